import pytest

from epsim.report.inspect_file import inspection


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Saves text or bytes as a file with no telling name."""
    path = tmp_path_factory.mktemp("readers") / "pasted"

    def save(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture(scope="session")
def inspect(saved):
    return lambda content: inspection([saved(content)])
