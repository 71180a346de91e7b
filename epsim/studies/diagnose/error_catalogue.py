"""Merges the files of all `known_errors` folders, and tells which software a path belongs to."""

from collections import defaultdict
from functools import cache

from epsim import libraries
from epsim.libraries.known_errors import ErrorFile, FactWords, KnownCause, KnownError, Software, read_error_files


class ErrorCatalogue:
    """The errors, causes, facts and software of all files. Several tables may describe one software."""

    def __init__(self, files: list[ErrorFile]) -> None:
        self.software: dict[str, Software] = {}
        for table in (table for file in files for table in file.software):
            self.software[table.name] = _merge(self.software.get(table.name, table), table)
        self.errors = {error.id: error for file in files for error in file.error}
        self.causes = {cause.id: cause for file in files for cause in file.cause}
        self.fact_lines = [fact for file in files for fact in file.fact]
        self.progress_lines = [line for file in files for line in file.progress]
        self.fact_words = {name: words for file in files for name, words in file.words.items()}
        for error in self.errors.values():
            self.fact_words[f"error.{error.id}"] = FactWords(says=error.meaning)
        self.variants: dict[str, list[KnownCause]] = defaultdict(list)
        """The variants of each cause, those with the most requirements first."""
        for cause in sorted(self.causes.values(), key=lambda cause: -len(cause.requires)):
            if general := self.causes.get(cause.variant_of):
                keys = ("likelier_with", "less_likely_with")
                inherited = {key: getattr(general, key) | getattr(cause, key) for key in keys}
                self.causes[cause.id] = cause.model_copy(update=inherited)
                self.variants[general.id].append(self.causes[cause.id])
        self.printed_by = {error.id: file.printed_by for file in files for error in file.error}
        self.cause_libraries = {cause.id: self.libraries_of(file.printed_by) for file in files for cause in file.cause}
        """The libraries that can run the software in whose file a cause is defined."""

        self.errors_by_text: dict[str, list[KnownError]] = defaultdict(list)
        self.patterns_by_software: dict[str, list[tuple[str, KnownError]]] = defaultdict(list)
        for error in self.errors.values():
            for text in error.texts:
                self.errors_by_text[text].append(error)
            self.patterns_by_software[self.printed_by[error.id]] += [(pattern, error) for pattern in error.patterns]
        self.software_by_path = {path: each.name for each in self.software.values() for path in each.paths}

    def libraries_of(self, software: str) -> frozenset[str]:
        """Returns the libraries under which the software can be running, or none if it is not tied to any."""
        return frozenset(self.software[software].libraries if software in self.software else ())

    def is_fork(self, name: str, origin: str) -> bool:
        """Returns whether `name` runs under only some of the libraries of `origin`, as a fork of it does."""
        return frozenset() < self.libraries_of(name) < self.libraries_of(origin)

    def terms_of(self, name: str) -> dict[str, str]:
        """Returns the meanings of the names in a software's assertions. A fork also has those of its origin."""
        origins = (each for each in self.software.values() if self.is_fork(name, each.name))
        return {term: words for each in (*origins, self.software[name]) for term, words in each.terms.items()}

    def find_owner(self, text: str, paths: frozenset[str] | None = None) -> str:
        """Returns the software whose source the text names, or "". `paths` limits the search to those paths.

        The innermost folder decides, unless an outer one shows a fork that keeps that folder's name.
        """
        text = text.lower()
        positions = {path: text.rfind(path.lower()) for path in (self.software_by_path if paths is None else paths)}
        found = sorted((position + len(path), len(path), path) for path, position in positions.items() if position >= 0)
        names = [self.software_by_path[path] for _, _, path in reversed(found)]
        forks = (name for name in names if self.is_fork(name, names[0]))
        return next(forks, names[0] if names else "")


def load_catalogue() -> ErrorCatalogue:
    return _read_catalogue(tuple(libraries.__path__))


@cache
def _read_catalogue(search_path: tuple[str, ...]) -> ErrorCatalogue:
    """`search_path` is the key of the cache, because the files depend on the folders that hold libraries."""
    return ErrorCatalogue(read_error_files())


def _merge(first: Software, second: Software) -> Software:
    lists = {
        key: tuple(dict.fromkeys((*value, *getattr(second, key)))) for key, value in first if isinstance(value, tuple)
    }
    return first.model_copy(update=lists | {"terms": first.terms | second.terms})
