"""The base classes and field types of a framework's flags and environment variables."""

import json
from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from epsim.formats.scenario import MAX_RANKS, MAX_TOKENS
from epsim.formats.validation import NonNegativeInt, PositiveInt, StrictModel


def _parse_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError("expected JSON") from None


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


RankCount = Annotated[PositiveInt, Field(le=MAX_RANKS)]
TokenCount = Annotated[PositiveInt, Field(le=MAX_TOKENS)]
SmallCount = Annotated[NonNegativeInt, Field(le=2**20)]
BatchSizes = Annotated[list[TokenCount], Field(min_length=1), BeforeValidator(_as_list)]
Fraction = Annotated[float, Field(gt=0, le=1)]
from_json = BeforeValidator(_parse_json)


class NestedSettings(BaseModel):
    """A flag's JSON value, of which only some keys decide a dispatch."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class LaunchFlags(StrictModel):
    """The flags that every framework has, under some name."""

    model: str = ""
    """The model's folder or Hugging Face name."""
    served_model_name: Annotated[list[str], BeforeValidator(_as_list)] = []
    quantization: str = ""
    nnodes: RankCount | None = None


class LaunchVariables(StrictModel):
    """A framework's environment variables, by their own names."""


FlagsT = TypeVar("FlagsT", bound=LaunchFlags)
VariablesT = TypeVar("VariablesT", bound=LaunchVariables)
