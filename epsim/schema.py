"""Building blocks for validated input, and errors that name the key, the value and the mend."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Self

from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from epsim.errors import InputError, suggestion


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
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

    return BeforeValidator(check)


Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_a_switch)]
Count = Annotated[int, Field(gt=0, lt=2**63), BeforeValidator(_not_a_switch)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_switch)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_switch)]
VersionText = Annotated[str, BeforeValidator(_version)]
Format = Annotated[int, BeforeValidator(_format)]


class Table(BaseModel):
    """A frozen table of input that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            if "format" in data and "format" in cls.model_fields:
                # A later format may have new keys, and that is the thing to say about it.
                try:
                    _format(data["format"])
                except ValueError as error:
                    raise ValueError(f"format = {data['format']!r}: {error}") from None
            for key in data:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}. {suggestion(str(key).lower(), cls.model_fields)}")
        return data

    @classmethod
    def parse(cls, data: object, *under: str) -> Self:
        """Validates `data`, which the user gave `under` those keys. Raises `InputError`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InputError("; ".join(_describe(problem, under) for problem in error.errors()[:5])) from None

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
def blamed_on(where: object) -> Iterator[None]:
    """Puts `where` (a file, a case or a key) in front of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}" if where else str(error)) from None
