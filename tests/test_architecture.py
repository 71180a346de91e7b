"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import re
from collections import Counter

import pytest

from epsim import libraries
from epsim._util.shipped_paths import PACKAGE

MODULES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
# NCCL is also a dependency of other libraries, so its name is a key of `[stack]` and the name of a wheel.
ALSO_A_DEPENDENCY = "nccl"


def library_knowledge(tree):
    """Yields each import of a library's folder, and each string with which the code could single out a library."""
    names = "|".join(name.replace("-", "[-_]?") for name in libraries.names() if name != ALSO_A_DEPENDENCY)
    any_name = re.compile(f"{names}|deep_?ep", re.IGNORECASE)
    folders = "|".join(name.replace("-", "_") for name in [*libraries.names(), "shared"])
    for node in ast.walk(tree):
        match node:
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                    if re.match(rf"epsim\.libraries\.({folders})\b", path):
                        yield path
            case ast.Constant(value=str(text) | bytes(text)) if not is_sentence(str(text)):
                yield from any_name.findall(str(text))
            case ast.Compare() | ast.MatchValue() | ast.Assign(value=ast.Constant()):
                yield from (text for text in strings(node) if text == ALSO_A_DEPENDENCY or any_name.match(text))
            case ast.Call(func=ast.Attribute(value=ast.Name(id="re")) | ast.Attribute(attr="startswith")):
                yield from filter(any_name.search, strings(node))


def is_sentence(text):
    return len(text.split()) > 2


def strings(node):
    return [each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str)]


def test_no_code_outside_libraries_branches_on_a_librarys_name():
    outside = {str(path): tree for path, tree in MODULES.items() if path.parts[0] != "libraries"}
    assert {path: found for path, tree in outside.items() if (found := list(library_knowledge(tree)))} == {}


@pytest.mark.parametrize(
    "code",
    [
        'if job.stack.library == "deepep-v1": pass',
        'slow = library != "nccl"',
        'has_sms = row.library in ("hybrid-ep", "trtllm")',
        'ok = row.kernel == "deepep-v1 low_latency"',
        'match name:\n case "nccl": pass',
        'BASELINE = "nccl"',
        'DEFAULTS = {"deepep-v2": 1}',
        'ok = name.startswith("deepep")',
        'TIMEOUT = re.compile("DeepEP timeout check failed")',
        "from epsim.libraries.deepep_v1.kernel_config import RANKS_PER_NODE",
        "from epsim.libraries import nccl",
        "import epsim.libraries.shared.nvshmem",
    ],
)
def test_a_planted_branch_on_a_librarys_name_is_found(code):
    assert list(library_knowledge(ast.parse(code)))


def test_the_package_has_at_most_14_parts():
    python_markers = {"__init__.py", "__main__.py", "__pycache__", "py.typed"}
    assert len({path.name for path in PACKAGE.iterdir()} - python_markers) <= 14


def test_no_two_classes_share_a_name():
    classes = (node for tree in MODULES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    repeated = {name for name, count in Counter(node.name for node in classes).items() if count > 1}
    assert repeated == {"Options", "Features"}  # Each library has its own.
