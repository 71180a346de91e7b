"""Writes the libraries' reference page, `docs/libraries.md`, from their options, features and rules."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from importlib.util import find_spec, module_from_spec
from itertools import groupby
from typing import Any
from unittest.mock import patch

from epsim import libraries
from epsim.formats.validation import StrictModel
from epsim.inputs.load_topology import list_topology_presets
from epsim.libraries.library import AnyLibrary
from epsim.libraries.rule import Rule
from epsim.report.support_matrix import EP_SIZES, MODEL, build_support_matrix, group_support

_INTRODUCTION = f"""\
# Libraries

`epsim list --markdown > docs/libraries.md` writes this page from the code.

A *rule* is a check that the real library makes. epsim reports every rule that a job breaks, in the order in which the
library would check them. An *inferred* rule was deduced from source or design, and was not confirmed by a report or a
run. A version range beside a rule, such as `>=2`, gives the library versions that make the check.

A failure that the library does not check for has no rule. Most such failures come out of the simulation, as
`doorbell-not-rung`, `qp-miswired` and `send-queue-overrun` do. Two are [known failures](hangs.md#known-failures), which
epsim looks up and does not simulate: `peer-atomic-lost`, and `credit-starved` when idle warps cause it.
A [known bug](scenarios.md#known-bugs) may or may not strike, so it is listed with the rules and only warns.

## What runs where

This table is for `{MODEL}` with default settings, at `ep` {EP_SIZES[0]} (one node) and {EP_SIZES[1]}.
Where a job does not run, the answer is the first fatal finding. "runs at {EP_SIZES[0]}, then" means that the job runs
at EP{EP_SIZES[0]}, and fails with that finding at EP{EP_SIZES[1]}.
"""


def library_reference() -> str:
    """Returns the whole page as Markdown."""
    all_libraries = libraries.find_all()
    parts = [_INTRODUCTION, _support_table(all_libraries)]
    for library in all_libraries:
        parts += _library_section(library)
    parts += ["## Not modelled for any library\n", libraries.read_not_modelled()]
    return "\n".join(parts)


def _support_table(all_libraries: Iterable[AnyLibrary]) -> str:
    rows = [
        (f"`{library.name}` {modes}", answer, ", ".join(f"`{name}`" for name in presets))
        for library in all_libraries
        for modes, answer, presets in group_support(build_support_matrix(library, list_topology_presets()))
    ]
    return _markdown_table(("Library and modes", "Answer", "Presets"), rows)


def _library_section(library: AnyLibrary) -> Iterator[str]:
    yield f"## {library.name}\n\n{library.title}. Versions: {', '.join(library.versions)}.\n"
    for heading, model in (("options", library.options), ("features", library.features)):
        if model.model_fields:
            yield _markdown_table((f"`{heading}`", "Default", "Meaning"), _field_rows(model))
    if library.env_variables:
        yield f"epsim reads these variables from `env`: {', '.join(f'`{name}`' for name in library.env_variables)}.\n"
    for stage, rules in groupby(library.rules, lambda rule: rule.stage):
        yield f"### {stage}\n"
        yield _markdown_table(("Finding", "Must hold", "In the log", "Source"), map(_rule_row, rules))
    if not_modelled := libraries.read_not_modelled(library.name):
        yield f"### Not modelled for {library.name}\n\n{not_modelled}"


def _field_rows(model: type[StrictModel]) -> Iterator[Sequence[str]]:
    """Yields each field's name, default and meaning. A default that depends on the job ends the field's description."""
    # A base class in another module is described by that module.
    described = [
        _with_descriptions(each).model_fields for each in model.__mro__ if each.__module__.startswith("epsim.libraries")
    ]
    for name, field in model.model_fields.items():
        descriptions = (fields[name].description for fields in described if name in fields)
        description = " ".join(next(filter(None, descriptions), "").split())
        meaning, _, default_in_words = description.partition("Default: ")
        fixed_default = str(field.default).lower() if isinstance(field.default, int) else ""
        yield f"`{name}`", default_in_words.removesuffix(".") or fixed_default, meaning.strip()


def _with_descriptions(model: type[StrictModel]) -> type[StrictModel]:
    """Returns a copy of the model whose fields have their docstrings as descriptions.

    pydantic reads docstrings only while a class is being defined, and doing so on import would add about 5% to a plain
    `epsim run`. So this runs a private copy of the model's module with `use_attribute_docstrings` turned on.
    """
    spec = find_spec(model.__module__)
    assert spec is not None
    assert spec.loader is not None
    module = module_from_spec(spec)
    with ExitStack() as patches:
        for base in (each for each in model.__mro__[1:] if issubclass(each, StrictModel)):
            patches.enter_context(patch.dict(base.model_config, use_attribute_docstrings=True))
        spec.loader.exec_module(module)
    return getattr(module, model.__name__)


def _rule_row(rule: Rule[Any]) -> Sequence[str]:
    notes = (rule.versions, rule.severity if rule.severity != "fatal" else "", "inferred" if rule.inferred else "")
    label = f"`{rule.id}` ({', '.join(filter(None, notes))})" if any(notes) else f"`{rule.id}`"
    return label, rule.must_hold, _code_span(rule.text) if rule.text else "", rule.source


def _code_span(text: str) -> str:
    return f"`` {text} ``" if "`" in text else f"`{text}`"


def _markdown_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |\n" for cells in (headers, *rows))
    return "".join([head, "|---" * len(headers) + "|\n", *body])
