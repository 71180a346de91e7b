"""Building blocks for validated input, and errors that name the key, the value and the mend."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from epsim._util.errors import InputError, suggestion
from epsim._util.files import read_table


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _workable(value: float) -> float:
    """Far outside any real figure, times overflow."""
    if value > 1e15 or 0 < value < 1e-9:
        raise ValueError("it should be between 1e-9 and 1e15")
    return value


def _version(value: object) -> str:
    if isinstance(value, float) and round(value, 1) == value:
        raise ValueError(f'a bare number is ambiguous; write "{value}" or "{value}0" in quotes')
    try:
        return Version(str(value)).public
    except InvalidVersion:
        raise ValueError('expected a version such as "3.4.5"') from None


def _format(value: object) -> object:
    if str(value) not in ("1", "1.0"):
        raise ValueError("this release of epsim reads format 1; a later format needs a later release")
    return 1


def one_of(*choices: str) -> BeforeValidator:
    """Accepts a choice in any letter case, with hyphens or underscores."""
    spellings = {choice.replace("-", "_"): choice for choice in choices}

    def check(value: object) -> str:
        spelling = str(value).strip().lower().replace("-", "_").replace(" ", "_")
        if spelling not in spellings:
            raise ValueError(f"not known. {suggestion(spelling, choices)}")
        return spellings[spelling]

    return BeforeValidator(check, json_schema_input_type=Literal[choices])


Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_a_switch)]
Count = Annotated[int, Field(gt=0, lt=2**63), BeforeValidator(_not_a_switch)]
workable = AfterValidator(_workable)
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_switch), workable]
NonNegative = Annotated[float, Field(ge=0, le=1e15, allow_inf_nan=False), BeforeValidator(_not_a_switch)]
VersionText = Annotated[str, BeforeValidator(_version)]
Format = Annotated[int, BeforeValidator(_format, json_schema_input_type=Literal[1])]


def check_keys(table: Mapping[Any, object], known: Collection[str]) -> None:
    if "format" in table and "format" in known:
        # A later format may have new keys, and that is the thing to say about it.
        try:
            _format(table["format"])
        except ValueError as error:
            raise InputError(f"format = {table['format']!r:.80}: {error}") from None
    for key in table:
        if key not in known:
            raise InputError(f"unknown key {key!r}. {suggestion(str(key).lower(), known)}")


class StrictModel(BaseModel):
    """A frozen table of input that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            check_keys(data, cls.model_fields)
        return data

    @classmethod
    def parse(cls, data: object, *under: str) -> Self:
        """Validates `data`, which the user gave `under` those keys. Raises `InputError`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InputError("; ".join(_describe(problem, under) for problem in error.errors()[:5])) from None

    @classmethod
    def read(cls, path: Path) -> Self:
        """From a TOML or JSON file. Raises `InputError`."""
        table = read_table(path)
        with error_context(path):
            return cls.parse(table)

    def fill_in(self, **defaults: object) -> Self:
        """A copy that takes `defaults` for whatever was not stated."""
        return self.model_copy(update={k: v for k, v in defaults.items() if k not in self.model_fields_set})


def _describe(problem: ErrorDetails, under: tuple[str, ...]) -> str:
    key = ".".join(map(str, (*under, *problem["loc"])))
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if problem["type"] == "missing":
        return f"{key} is missing"
    if problem["type"] in ("model_type", "dict_type"):
        reason = "it should be a table of keys"
    if isinstance(problem["input"], Mapping):
        return f"{key}: {reason}" if key else reason
    return f"{key} = {problem['input']!r:.80}: {reason}"


@contextmanager
def error_context(where: object) -> Iterator[None]:
    """Puts `where` (a file, a case or a key) in front of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}" if where else str(error)) from None
