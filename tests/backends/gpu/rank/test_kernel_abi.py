"""Compares the ctypes structures with the C++ sources, because at run time only their sizes are compared."""

import ast
import ctypes
import re
from pathlib import Path
from typing import get_args

import pytest

from epsim._util import shipped_paths
from epsim.backends.gpu.rank import kernel_abi
from epsim.backends.gpu.rank_messages import WaitKind

PATHS = [*sorted(shipped_paths.KERNELS.rglob("*.cu*")), shipped_paths.KERNELS / "nic/queues.h"]
SOURCE = re.sub(r"//.*", "", "".join(path.read_text() for path in PATHS))
FIELDS = {
    name: [field for field, _ in value._fields_]
    for name, value in vars(kernel_abi).items()
    if isinstance(value, type) and issubclass(value, ctypes.Structure)
}


def cpp_fields(struct):
    """Returns the names of a struct's data members, which come before its functions and constants."""
    members = re.search(rf"struct {struct} \{{(.*?)(template|__device__|static|\}};)", SOURCE, re.DOTALL)[1]
    return re.findall(r"(\w+)(?:\[\d+\])?[,;]", members)


@pytest.mark.parametrize("struct", FIELDS)
def test_a_structure_has_the_fields_of_its_struct_in_order(struct):
    assert FIELDS[struct] == cpp_fields(struct)


def test_the_wait_kinds_are_in_the_order_of_the_enum():
    names = re.findall(r"k(\w+),", re.search(r"enum class WaitKind : int \{(.*?)\}", SOURCE, re.DOTALL)[1])
    assert [name.lower() for name in names] == ["none", *(kind.replace(" ", "") for kind in get_args(WaitKind))]


def test_every_keyword_given_to_a_structure_is_one_of_its_fields():
    """ctypes accepts any other keyword, and leaves the intended field zero."""
    keywords = [
        (node.func.attr, keyword.arg)
        for path in Path(kernel_abi.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in FIELDS
        for keyword in node.keywords
    ]
    assert keywords
    assert [(struct, name) for struct, name in keywords if name not in FIELDS[struct]] == []
