"""The base class and field types of every validated input. Their errors name the key, the value and the fix."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from epsim._util.errors import InputError, did_you_mean
from epsim._util.toml_and_json import read_table
from epsim.formats.units import in_unit_of_key

_MAX_ERRORS_SHOWN = 5
USUAL_NAMES = {"ib": "infiniband", "rocev2": "roce", "roce_v2": "roce", "bfloat16": "bf16", "ll": "low_latency"}
"""epsim's name for each value that people also know by another."""


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _check_magnitude(value: float) -> float:
    """Rejects values so far from any real figure that the times computed from them would overflow."""
    if value > 1e15 or 0 < value < 1e-9:
        raise ValueError("it should be between 1e-9 and 1e15")
    return value


def _parse_version(value: object) -> str:
    # TOML and JSON read both 3.1 and 3.10 as the same float.
    if isinstance(value, float) and round(value, 1) == value:
        raise ValueError(f'a bare number is ambiguous; write "{value}" or "{value}0" in quotes')
    try:
        return Version(str(value)).public
    except InvalidVersion:
        raise ValueError('expected a version such as "3.4.5"') from None


def _check_format_version(value: object) -> object:
    if str(value) not in ("1", "1.0"):
        raise ValueError("this release of epsim reads format 1; a later format needs a later release")
    return 1


def snake_case(name: object) -> str:
    return str(name).strip().lower().replace("-", "_").replace(" ", "_")


def one_of(*choices: str) -> BeforeValidator:
    """Returns a validator that accepts one of `choices`, in any letter case and with hyphens, underscores or spaces."""
    choice_by_spelling = {choice.replace("-", "_"): choice for choice in choices}

    def check(value: object) -> str:
        spelling = snake_case(value)
        if spelling not in choice_by_spelling and USUAL_NAMES.get(spelling) in choice_by_spelling:
            spelling = USUAL_NAMES[spelling]
        if spelling not in choice_by_spelling:
            raise ValueError(f"this value is not known. {did_you_mean(spelling, choices)}")
        return choice_by_spelling[spelling]

    return BeforeValidator(check, json_schema_input_type=Literal[choices])


limit_magnitude = AfterValidator(_check_magnitude)

# Unlike pydantic's own number types, these reject booleans, infinities and values that would overflow.
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_reject_bool)]
PositiveInt = Annotated[int, Field(gt=0, lt=2**63), BeforeValidator(_reject_bool)]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_reject_bool), limit_magnitude]
NonNegativeFloat = Annotated[float, Field(ge=0, le=1e15, allow_inf_nan=False), BeforeValidator(_reject_bool)]

VersionString = Annotated[str, BeforeValidator(_parse_version)]
"""A software version in its normal form, without a local suffix such as `+cu128`."""
FormatVersion = Annotated[int, BeforeValidator(_check_format_version, json_schema_input_type=Literal[1])]
"""The type of a stored file's `format` key."""


def check_keys(table: Mapping[Any, object], known: Collection[str]) -> None:
    """Raises `InputError` if `table` has a key that is not in `known`, or a `format` that this release cannot read."""
    if "format" in table and "format" in known:
        # Check the format first, because a later format is the real cause of any unknown keys that it has.
        try:
            _check_format_version(table["format"])
        except ValueError as error:
            raise InputError(f"format = {table['format']!r:.80}: {error}") from None
    for key in table:
        if key not in known:
            raise InputError(f"unknown key {key!r}. {did_you_mean(str(key).lower(), known)}")


def respell_keys(table: Mapping[Any, Any], known: Collection[str]) -> dict[Any, Any]:
    """Returns the table with `ep` for `EP` and `nic_gbit` for `nic-gbit`. Raises `InputError` if it has both."""
    respelled: dict[Any, Any] = {}
    for key, value in table.items():
        name = key if key in known or snake_case(key) not in known else snake_case(key)
        if name in respelled:
            raise InputError(f"the key {name!r} is given twice, in different spellings")
        respelled[name] = value
    return respelled


class StrictModel(BaseModel):
    """The base class of every table of user input. It is immutable, and it rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys_and_convert_units(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        check_keys(data, cls.model_fields)
        return {key: in_unit_of_key(key, value) for key, value in data.items()}

    @classmethod
    def respell(cls, data: Any) -> Any:
        """Applies `respell_keys` to a table, or to a list of tables, and to the tables inside."""
        if isinstance(data, list | tuple):
            return [cls.respell(item) for item in data]
        if not isinstance(data, Mapping):
            return data
        inner = _inner_tables(cls)
        table = respell_keys(data, cls.model_fields)
        return {key: inner[key].respell(value) if key in inner else value for key, value in table.items()}

    @classmethod
    def parse(cls, data: object, *under: str) -> Self:
        """Validates `data` and returns the model. Raises `InputError`.

        `under` gives the keys that enclose `data` in the user's file, so that an error can name the full dotted key.
        """
        try:
            return cls.model_validate(cls.respell(data))
        except ValidationError as error:
            problems = error.errors()[:_MAX_ERRORS_SHOWN]
            raise InputError("; ".join(_describe_problem(problem, under) for problem in problems)) from None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads and validates a TOML or JSON file. Raises an `InputError` that names the file."""
        table = read_table(path)
        with error_context(path):
            return cls.parse(table)

    def fill_in(self, **defaults: object) -> Self:
        """Returns a copy in which each field that has not been set takes its value from `defaults`, unvalidated."""
        unset = {name: value for name, value in defaults.items() if name not in self.model_fields_set}
        return self.model_copy(update=unset)


@cache
def _inner_tables(model: type[StrictModel]) -> dict[str, type[StrictModel]]:
    """Returns the model of each field that holds a table, or a list of tables, of one kind."""

    def find(annotation: object) -> list[type[StrictModel]]:
        if isinstance(annotation, type) and issubclass(annotation, StrictModel):
            return [annotation]
        return [] if get_origin(annotation) is dict else [each for part in get_args(annotation) for each in find(part)]

    found = {name: find(field.annotation) for name, field in model.model_fields.items()}
    return {name: models[0] for name, models in found.items() if len(models) == 1}


def _describe_problem(problem: ErrorDetails, under: tuple[str, ...]) -> str:
    """Rewrites one of pydantic's errors as `key = value: reason`."""
    key = ".".join(map(str, (*under, *problem["loc"])))
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if problem["type"] == "missing":
        return f"{key} is missing"
    if problem["type"] in ("model_type", "dict_type"):
        reason = "it should be a table of keys"
    if problem["type"] in ("tuple_type", "list_type", "set_type", "frozen_set_type"):
        reason = f"it should be a list{_example_list(problem['input'])}"
    if isinstance(problem["input"], Mapping):
        return f"{key}: {reason}" if key else reason
    return f"{key} = {problem['input']!r:.80}: {reason}"


def _example_list(value: object) -> str:
    """Shows the value as a list. A shell may have removed the quotes of one that was typed as a list."""
    if isinstance(value, Mapping):
        return " of tables, each of which has double brackets in TOML"
    items = [item if item.isdigit() else f'"{item}"' for item in re.findall(r"""[^][,\s'"]+""", f"{value!s:.80}")]
    return f", such as [{', '.join(items)}]. In a shell, put single quotes around it"


@contextmanager
def error_context(where: object) -> Iterator[None]:
    """Prefixes the message of any `InputError` raised inside it with `where`, which is a file, a case or a key."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}" if where else str(error)) from None
