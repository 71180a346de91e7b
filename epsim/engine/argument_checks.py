"""Checks the arguments that a protocol passes to verbs and devices.

Each check raises `InputError`. Its `name` parameter is how the error refers to the argument, such as "Put's peers".
"""

import reprlib
from typing import Any, NoReturn

import numpy as np

from epsim._util.arrays import Ints
from epsim._util.errors import InputError

MAX_VALUE = 10**15
"""The largest size, time or count that is accepted. Sums of such values still fit in 64-bit arrays."""
_SHORT_ARRAY = 4096
"""Below this length, `argmin` and `argmax` are several times faster than `min` and `max`."""
_INT64 = np.dtype(np.int64)
_INTEGERS = (int, np.integer)
_NUMBERS = (float, *_INTEGERS, np.floating)


def reject(name: str, value: object, requirement: str) -> NoReturn:
    """Raises an error that shows the value and says what it must be."""
    shown = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    raise InputError(f"{name} is {reprlib.repr(shown)}; it must be {requirement}")


def check_number(name: str, value: object, *, positive: bool = False) -> None:
    """Requires a number from 0 to `MAX_VALUE`. With `positive`, 0 is rejected."""
    in_range = isinstance(value, _NUMBERS) and 0 <= value <= MAX_VALUE
    if not in_range or (positive and not value):
        reject(name, value, f"a number {'above 0 and up' if positive else 'from 0'} to {MAX_VALUE:g}")


def check_integer(name: str, value: object, minimum: int = 1, *, below: int = MAX_VALUE + 1) -> None:
    if not (isinstance(value, _INTEGERS) and minimum <= value < below):
        limits = f"{minimum} or more" if below > MAX_VALUE else f"from {minimum} to {below - 1}"
        reject(name, value, f"a whole number, {limits}")


def check_type(name: str, value: object, expected: type, requirement: str = "", *, optional: bool = False) -> None:
    """Requires an instance of `expected`. With `optional`, None is accepted too."""
    if not (isinstance(value, expected) or (optional and value is None)):
        reject(name, value, requirement or f"a {expected.__name__}")


def check_program(name: str, value: object) -> None:
    if not hasattr(value, "__iter__"):
        reject(name, value, "a generator of verbs: the result of calling a function that yields them")


def to_int_array(name: str, values: object, *, minimum: int = 0, below: int = MAX_VALUE + 1) -> Ints:
    """Returns the values as a one-dimensional integer array. A single value becomes an array of length one."""
    try:
        array = np.asarray(values)
    except ValueError:  # A ragged list is rejected below, with the other values that are not numbers.
        array = np.array([None])
    array, kind = array if array.ndim else array.reshape(1), array.dtype.kind
    if array.ndim != 1 or kind not in "iubf":
        reject(name, values, "a whole number, or a flat array of them")
    if len(array) >= _SHORT_ARRAY:
        in_range = minimum <= array.min() and array.max() < below
    else:
        in_range = not len(array) or (minimum <= array.item(array.argmin()) and array.item(array.argmax()) < below)
    if not in_range:
        out_of_range = array[~((minimum <= array) & (array < below))][0]
        raise InputError(f"{name} has {out_of_range}; it must be from {minimum} to {below - 1:g}")
    if kind == "f" and (array % 1).any():
        reject(name, values, "a whole number, or a flat array of them")
    return array if array.dtype is _INT64 else array.astype(np.int64, copy=False)


def to_int_or_array(name: str, values: Any, length: int, *, minimum: int = 0, below: int = MAX_VALUE + 1) -> Any:
    """Returns a single value as an integer, and anything else as an integer array, which must have `length` values."""
    if isinstance(values, _INTEGERS) and minimum <= values < below:
        return int(values)
    array = to_int_array(name, values, minimum=minimum, below=below)
    if array is not values and not np.ndim(values):
        return array.item()
    if len(array) != length:
        raise InputError(f"{name} has {len(array)} values; it must be one value, or have {length}")
    return array


def to_bool_or_array(name: str, values: Any, length: int) -> Any:
    """Does what `to_int_or_array` does, for values that are true or false."""
    is_mask = isinstance(values, np.ndarray) and values.dtype.kind == "b" and values.shape == (length,)
    return values if is_mask or isinstance(values, bool) else to_int_or_array(name, values, length, below=2) > 0
