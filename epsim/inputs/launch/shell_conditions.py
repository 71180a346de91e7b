"""Decides a script's simplest conditions, which compare known values, so that only the branch that applies is read."""

import operator
import re
from collections.abc import Callable
from typing import Any

from tree_sitter import Node

from epsim.inputs.launch.shell_words import ShellVariables, source_of
from epsim.inputs.launch.unknown_values import UnknownValue, find_unknown

_TEXT_COMPARISONS = {"=": operator.eq, "==": operator.eq, "!=": operator.ne}
_NUMBER_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_UNDECIDED = UnknownValue("")


def decide(node: Node, variables: ShellVariables) -> bool | UnknownValue:
    """Returns whether a test holds. If that is not known, returns the variable that it needs, or an empty source."""
    operands = [child for child in node.named_children if child.type != "test_operator"]
    sign = next((source_of(child) for child in node.children if child not in operands), "")
    if node.type == "test_command" and len(operands) == 1:
        return decide(operands[0], variables)
    if node.type not in ("unary_expression", "binary_expression", "list"):
        return _UNDECIDED
    if sign in ("&&", "||"):
        answers, decisive = [decide(operand, variables) for operand in operands], sign == "||"
        return (
            decisive
            if decisive in answers
            else next((each for each in answers if each != (not decisive)), not decisive)
        )
    texts = [source_of(each) if each.type == "extglob_pattern" else variables.text_of(each) for each in operands]
    if unknown := find_unknown(texts):
        return unknown
    if sign in ("-n", "-z") and len(texts) == 1:
        return bool(texts[0]) == (sign == "-n")
    if sign in _TEXT_COMPARISONS and len(texts) == 2 and not re.search(r"[*?\[]", texts[1]):
        return _TEXT_COMPARISONS[sign](*texts)
    if sign in _NUMBER_COMPARISONS and len(texts) == 2 and all(re.fullmatch(r"-?\d{1,18}", each) for each in texts):
        return _NUMBER_COMPARISONS[sign](*map(int, texts))
    return _UNDECIDED
