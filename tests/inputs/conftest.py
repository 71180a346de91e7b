import pytest

from epsim.studies.inspect_files import inspect_files


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A function that saves text or bytes and returns the path. The file's name does not reveal its format."""
    path = tmp_path_factory.mktemp("readers") / "pasted"

    def save(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture(scope="session")
def inspect(saved):
    """A function that returns what `epsim inspect` finds in text or bytes."""
    return lambda content: inspect_files([saved(content)])
