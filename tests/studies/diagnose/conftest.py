import pytest

from epsim.studies.diagnose import diagnose
from tests.helpers import scenario


@pytest.fixture(scope="module")
def diagnose_text(tmp_path_factory):
    """Returns a function that diagnoses text or bytes as `run.log`. Its keywords, if any, are the scenario's keys."""
    path = tmp_path_factory.mktemp("diagnose") / "run.log"

    def diagnose_as_log(text, **keys):
        path.write_bytes(text if isinstance(text, bytes) else text.encode(errors="replace"))
        return diagnose([path], scenario(**keys) if keys else None)

    return diagnose_as_log
