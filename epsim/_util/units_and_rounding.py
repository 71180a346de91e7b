"""Byte units and integer rounding, for computing buffer sizes."""

KIB, MIB, GIB = 2**10, 2**20, 2**30
INT32_MAX = 2**31 - 1


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
