"""Reads whole numbers from a model's config, in which model families use different keys for the same size."""

from typing import Any

from epsim._util.errors import InputError

Config = dict[str, Any]

_MAX_COUNT = 2**20


def get_count(config: Config, keys: tuple[str, ...], default: int | None = None) -> int:
    """Returns the positive integer under the first of `keys` that is set. Zero and null count as not set."""
    for key in keys:
        if value := config.get(key):
            digits = str(value).strip().removesuffix(".0")
            if not (digits.isdecimal() and len(digits) < 9 and 0 < int(digits) <= _MAX_COUNT):
                raise InputError(f"{key} = {value!r:.80}: expected a whole number from 1 to {_MAX_COUNT}")
            return int(digits)
    if default is None:
        raise InputError(f"not a complete model config: it has none of {', '.join(keys)}")
    return default
