"""An error message of an upstream source, and the sample values that stand for what it prints at run time."""

import re
from dataclasses import dataclass

SAMPLE_NUMBER = "7"
SAMPLE_TEXT = "value"

_SAMPLE_BY_EXPRESSION = {
    r"(?i)strerror": "Invalid argument",
    r"GetErrorString|(?i:err_?str)": "invalid argument",
    r"GetErrorName": "cudaErrorInvalidValue",
    r"get_device_name|devName|(?:dev|device)->name": "mlx5_0",
}
_TEXT_EXPRESSION = re.compile(r"(?i)name|path|backend|mode|type|msg|message|reason|%s")


@dataclass(frozen=True)
class UpstreamMessage:
    """One place in a source that prints or raises an error."""

    path: str
    """The file, relative to the checkout."""
    line: int
    summary: str
    """The message without its location, on one line. Messages with the same summary count once."""
    printed: str
    """What the user sees, which may be several lines."""


def sample_value(expression: str, *, may_be_number: bool = True) -> str:
    """Returns a value that the source's `expression` could have."""
    for pattern, value in _SAMPLE_BY_EXPRESSION.items():
        if re.search(pattern, expression):
            return value
    return SAMPLE_NUMBER if may_be_number and not _TEXT_EXPRESSION.search(expression) else SAMPLE_TEXT


def traceback_frame(path: str, line: int, function: str, code: str) -> str:
    """Returns the lines that Python prints before an exception."""
    return f'Traceback (most recent call last):\n  File "{path}", line {line}, in {function}\n    {code}\n'


def one_line(text: str) -> str:
    return " ".join(text.split())
