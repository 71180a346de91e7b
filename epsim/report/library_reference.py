"""The libraries' reference page, written from their settings and rules."""

import ast
import inspect
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise

from epsim import libraries
from epsim.formats.validation import StrictModel
from epsim.inputs.cluster_graph import presets
from epsim.libraries.library import AnyLibrary
from epsim.report.support_matrix import MODEL, WIDTHS, summary, support

_INTRODUCTION = f"""\
# Libraries

`epsim list --markdown > docs/libraries.md` writes this page from the code.

A rule is something that the real library checks. Every broken rule is reported, in the order in which a job meets them.
An *inferred* rule was deduced from source or design, and not confirmed by a report or a run. A failure that nothing
checks has no rule: it comes out of the simulation, as `doorbell-not-rung`, `qp-miswired`, `peer-atomic-lost`,
`send-queue-overrun` and `credit-starved` do.

## What runs where

For `{MODEL}` with nothing else stated, at `ep` {WIDTHS[0]} (one node) and {WIDTHS[1]}.
A cell that does not run names the first finding.
"""

_LEFT_OUT = """\
## Left out

| What | Why |
|---|---|
| A 32-bit remote offset that overflows (NCCL 7c308bfe) | It is in NCCL EP, which is not modelled |
| An unroutable RoCE GID chosen by default (UCCL PR 803) | It is in UCCL-EP, which is not modelled |
| Tensors' types, shapes and strides; an expert twice in one token | A scenario's are always well formed |
| A second or different NCCL in the process | A scenario does not describe the process |
| V1's calls that set and clear the mask | A scenario masks a rank only by timeout |
| V2's check for torch's deterministic mode | A scenario states that mode only for V1 |
| V2's separate SM count for combine; the size of Engram's table | A scenario has one SM count, and no table |
| V2's 65 QPs on ConnectX-8 | A topology has a NIC's rate but not its model. State `num_allocated_qps = 65` |
| hybrid-ep's fused permute | Its permute is not modelled |
| TensorRT-LLM's compile-time limits | Its source was not read |
"""


def library_reference() -> str:
    everything = [libraries.find(name) for name in libraries.names()]
    rows = [
        (f"`{library.name}` {mode}", *map(summary, by_topology.values()))
        for library in everything
        for mode, by_topology in support(library).items()
    ]
    matrix = _table(("", *(f"`{name}`" for name in presets())), rows)
    return "\n".join([_INTRODUCTION, matrix, *(part for each in everything for part in _section(each)), _LEFT_OUT])


def _section(library: AnyLibrary) -> Iterator[str]:
    yield f"## {library.name}\n\n{library.title}. Versions: {', '.join(library.versions)}.\n"
    for heading, settings in (("options", library.options), ("features", library.features)):
        if rows := _settings(settings):
            yield _table((f"`{heading}`", "Default", "Meaning"), rows)
    if library.variables:
        yield f"It reads these from `env`: {', '.join(f'`{name}`' for name in library.variables)}.\n"
    for stage, rules in groupby(library.rules, lambda rule: rule.stage):
        yield f"### {stage}\n"
        rows = []
        for rule in rules:
            notes = (rule.versions, rule.severity if rule.severity != "fatal" else "", "inferred" * rule.inferred)
            label = f"`{rule.id}`" + (f" ({', '.join(filter(None, notes))})" if any(notes) else "")
            text = f"`` {rule.text} ``" if "`" in rule.text else rule.text and f"`{rule.text}`"
            rows.append((label, rule.must_hold, text, rule.source))
        yield _table(("Finding", "Must hold", "In the log", "Source"), rows)


def _settings(settings: type[StrictModel]) -> list[Sequence[str]]:
    """A setting's docstring ends with its default, where that depends on the job."""
    meanings, rows = _docstrings(settings), list[Sequence[str]]()
    for name, field in settings.model_fields.items():
        meaning, _, default = meanings[name].partition("Default: ")
        constant = str(field.default).lower() if isinstance(field.default, int) else ""
        rows.append((f"`{name}`", default.removesuffix(".") or constant, meaning.strip()))
    return rows


def _docstrings(settings: type[StrictModel]) -> dict[str, str]:
    """Python does not keep the string that follows a field, so it is read from the source."""
    found = {}
    for owner in settings.__mro__[: settings.__mro__.index(StrictModel)]:
        for field, after in pairwise(ast.iter_child_nodes(ast.parse(inspect.getsource(owner)).body[0])):
            match field, after:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = " ".join(text.split())
    return found


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |\n" for cells in (headers, *rows))
    return "".join([head, "|---" * len(headers) + "|\n", *body])
