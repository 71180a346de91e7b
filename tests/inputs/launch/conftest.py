import pytest

from epsim.formats.result import first_fatal
from epsim.inputs.launch import LaunchOptions, read_launch
from epsim.inputs.resolve import resolve
from epsim.libraries.vendor import broken_rule


class Launched:
    """A file's launch lines, with shortcuts to each phase's job and to the first check that it fails."""

    def __init__(self, launch):
        self.launch, self.server = launch, launch.servers[0]
        self.flags, self.env = self.server.deployment.flags, self.server.deployment.env
        self.phases = [case for server in launch.servers for case in server.calls_by_case]
        self.findings = {finding.id: finding for finding in self.server.deployment.findings}

    def job(self, phase):
        assert phase in self.phases
        return resolve(self.launch.scenario.cases().get(phase, self.launch.scenario))

    def calls(self, phase):
        """Returns the library, the mode, the EP size, the tokens per rank and the tokens that the buffers hold."""
        job = self.job(phase)
        return job.stack.library, job.workload.mode, job.workload.ep, job.workload.tokens, job.workload.max_tokens

    def failure(self, phase):
        """Returns the id and the fix of the first failed check, or None."""
        if finding := first_fatal(self.findings.values()):
            return finding.id, finding.fix
        finding = broken_rule(self.job(phase))
        return finding and (finding.id, self.launch.server_of(phase).calls_by_case[phase].fixes.get(finding.id))


@pytest.fixture
def launch(tmp_path):
    def read(text, topology="h200-ib", *, version=None, additions=(), **settings):
        path = tmp_path / "launch.txt"
        path.write_text(text)
        settings = {key.replace("__", "."): value for key, value in settings.items()}
        settings |= {"cluster.topology": topology} if topology else {}
        found = read_launch(path, LaunchOptions(settings=settings, additions=additions, version=version))
        return found and Launched(found)

    return read
