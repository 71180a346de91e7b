"""Checks of the values that a protocol gives to verbs and devices. Each raises `InputError`, naming `what` is wrong."""

from collections.abc import Iterable
from reprlib import repr as brief
from typing import Any, NoReturn

import numpy as np

from epsim._util.arrays import Ints
from epsim._util.errors import InputError

LARGEST = 10**15
"""Of any size, time or count. Sums of such still fit the arrays."""


def refuse(what: str, value: object, rule: str) -> NoReturn:
    shown = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    raise InputError(f"{what} is {brief(shown)}; it must be {rule}")


def amount(what: str, value: object, *, positive: bool = False) -> None:
    if not (isinstance(value, float | int | np.integer | np.floating) and 0 <= value <= LARGEST) or (
        positive and not value
    ):
        refuse(what, value, f"a number {'above 0 and up' if positive else 'from 0'} to {LARGEST:g}")


def whole(what: str, value: object, least: int = 1) -> None:
    if not (isinstance(value, int | np.integer) and least <= value <= LARGEST):
        refuse(what, value, f"a whole number, {least} or more")


def instance(what: str, value: object, kind: type, rule: str = "", *, optional: bool = False) -> None:
    if not (isinstance(value, kind) or (optional and value is None)):
        refuse(what, value, rule or f"a {kind.__name__}")


def program(what: str, value: object) -> None:
    instance(what, value, Iterable, "a generator of verbs: the result of calling a function that yields them")


def integers(what: str, values: object, *, least: int = 0, below: int = LARGEST + 1) -> Ints:
    """As an array of one dimension. A single value is an array of one."""
    try:
        array = np.atleast_1d(np.asarray(values))
    except ValueError:
        array = np.array([None])
    if array.ndim != 1 or array.dtype.kind not in "iubf":
        refuse(what, values, "a whole number, or a flat array of them")
    if array.size and not least <= array.min() <= array.max() < below:
        outside = array[~((least <= array) & (array < below))][0]
        raise InputError(f"{what} has {outside}; it must be from {least} to {below - 1:g}")
    if array.dtype.kind == "f" and (array % 1).any():
        refuse(what, values, "a whole number, or a flat array of them")
    return array.astype(np.int64, copy=False)


def one_or_each(what: str, values: Any, length: int, *, least: int = 0, below: int = LARGEST + 1) -> Any:
    """One integer for all, or an array of `length`."""
    if isinstance(values, int) and least <= values < below:
        return values
    array = integers(what, values, least=least, below=below)
    if not np.ndim(values):
        return array.item()
    if len(array) != length:
        raise InputError(f"{what} has {len(array)} values; it must be one value, or have {length}")
    return array
