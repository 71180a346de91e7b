"""Converts a number that is written with its unit, such as `200G` or `45.5 us`, to the unit that its key names."""

import re

_RATE = r"(?:ps|/s(?:ec)?)"
# For each ending of a key: the spellings of each unit, and its size in the key's unit. B is a byte and b is a bit.
_UNITS_BY_KEY_ENDING: dict[str, dict[str, float]] = {
    "gbit": {rf"[Gg](?:b(?:it)?{_RATE}?|bE)?|GBit{_RATE}?": 1, rf"T(?:b(?:it)?{_RATE}?)?": 1e3, rf"GB{_RATE}": 8},
    "gbytes_s": {rf"GB{_RATE}": 1, rf"TB{_RATE}": 1e3, rf"Gb(?:it)?{_RATE}": 1 / 8},
    "us": {"[uµμ]s(?:ec)?": 1, "ns": 1e-3, "ms": 1e3, "s": 1e6},
    "ms": {"[uµμ]s(?:ec)?": 1e-3, "ms": 1, "s": 1e3},
    "gib": {"GiB": 1, "MiB": 1 / 1024},
    "kib": {"KiB": 1},
}
_NUMBER = r"\d{1,15}(?:\.\d{1,15})?"
_QUANTITY = re.compile(rf"({_NUMBER}) ?([A-Za-zµμ/]{{1,12}})")
_RATIO = re.compile(rf"({_NUMBER}) ?: ?({_NUMBER})")


def in_unit_of_key(key: str, value: object) -> object:
    """Returns the number that `value` spells with a unit or as a ratio, and any other value unchanged.

    Raises `ValueError` if the key names a unit that the value's cannot be converted to.
    """
    if not isinstance(value, str):
        return value
    if key == "oversubscription" and (ratio := _RATIO.fullmatch(value.strip())):
        # People write both 2:1 and 1:2 for a network whose uplinks have half the bandwidth.
        smaller, larger = sorted(map(float, ratio.groups()))
        return larger / smaller if smaller else value
    ending = next((ending for ending in _UNITS_BY_KEY_ENDING if f"_{key}".endswith(f"_{ending}")), None)
    if not (ending and (quantity := _QUANTITY.fullmatch(value.strip()))):
        return value
    for spellings, size in _UNITS_BY_KEY_ENDING[ending].items():
        if re.fullmatch(spellings, quantity[2]):
            return float(quantity[1]) * size
    raise ValueError(f"{key} = {value!r}: this unit is not known for it. Give the number alone, in the key's unit")
