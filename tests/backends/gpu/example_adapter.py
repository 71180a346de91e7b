"""The adapter that docs/kernels.md shows, so that tests run the very text that users copy."""

import re
from pathlib import Path

MANUAL = Path(__file__).parents[3] / "docs" / "kernels.md"
SOURCE = re.search(r"^```python\n(.*?)^```", MANUAL.read_text(), re.S | re.M)[1]
PLANTED_BUG = ("total.chunk(setup.ep)[setup.rank]", "total.chunk(setup.ep)[0]")


def write(folder, module, *replacements, extra=""):
    """Writes the example, with any replacements made, and returns its name for `kernels`."""
    source = SOURCE
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new)
    (folder / f"{module}.py").write_text(source + extra)
    return f"{module}:GatherAndReduce"
