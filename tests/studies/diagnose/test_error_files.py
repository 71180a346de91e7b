"""The files in the `known_errors` folders agree with each other, and with the scenario format."""

import re
from collections import Counter

import pytest
from packaging.specifiers import SpecifierSet

from epsim import libraries
from epsim.formats.scenario import Cluster, Stack, Workload
from epsim.libraries.known_errors import read_error_files
from epsim.libraries.log_patterns import ABSENT_RANK_CAUSES
from epsim.studies.diagnose.error_catalogue import ErrorCatalogue
from epsim.studies.diagnose.library_patterns import LibraryPatterns
from epsim.studies.diagnose.line_reader import compile_pattern

BUILT_IN_FACTS = {"crosses_nodes", "has_nvlink", "is_benchmark", "framework", "has_made_progress"}
BUILT_IN_FACTS |= {"silent_ranks", "has_one_silent_rank"}


@pytest.fixture(scope="module")
def files():
    return read_error_files()


@pytest.fixture(scope="module")
def catalogue(files):
    return ErrorCatalogue(files)


@pytest.mark.parametrize("table", ["error", "cause"])
def test_ids_are_unique(files, table):
    counts = Counter(entry.id for file in files for entry in getattr(file, table))
    assert [name for name, count in counts.items() if count > 1 or not re.fullmatch(r"[a-z0-9.-]+", name)] == []


def test_no_two_errors_have_the_same_text(catalogue):
    assert [text for text, errors in catalogue.errors_by_text.items() if len(errors) > 1] == []


def test_every_name_that_is_referred_to_is_defined(files, catalogue):
    patterns = LibraryPatterns()
    causes = {cause for each in (*catalogue.errors.values(), *patterns.timeouts) for cause in each.causes}
    causes |= {rule.general_cause for rule in patterns.survivable_rules.values() if rule.general_cause}
    causes |= {cause.variant_of for cause in catalogue.causes.values() if cause.variant_of}
    rule_ids = {rule.id for library in libraries.find_all() for rule in library.rules}
    assert {cause.same_as_rule for cause in catalogue.causes.values()} | patterns.vague_rule_ids <= rule_ids | {""}
    assert causes.union(ABSENT_RANK_CAUSES) - catalogue.causes.keys() == set()
    assert {file.printed_by for file in files if file.error} - catalogue.software.keys() == set()
    names = {name for each in catalogue.software.values() for name in each.libraries}
    assert names.union(*(cause.fix_by_library for cause in catalogue.causes.values())) <= set(libraries.names())


def test_every_error_can_be_found_and_leads_to_a_check_and_a_fix(catalogue):
    errors = catalogue.errors.values()
    assert [error.id for error in errors if not (error.texts or error.patterns)] == []
    assert [error.id for error in errors if not (error.causes or (error.check and error.fix))] == []
    assert [cause.id for cause in catalogue.causes.values() if not (cause.check and cause.fix)] == []


def test_patterns_compile_and_have_keywords(catalogue):
    patterns = [each for error in catalogue.errors.values() for each in (*error.patterns, error.can_cause) if each]
    patterns += [cause.explains for cause in catalogue.causes.values() if cause.explains]
    lines = (*catalogue.fact_lines, *catalogue.progress_lines)
    patterns += [line.pattern for line in lines]
    keywords = [*catalogue.errors_by_text, *(keyword for line in lines for keyword in line.keywords)]
    for software in catalogue.software.values():
        patterns += software.error_lines
        keywords += software.keywords
        assert software.keywords or not (software.error_lines or software.assertion_lines), software.name
        assert all("condition" in compile_pattern(each).groupindex for each in software.assertion_lines), software.name
    assert [pattern for pattern in patterns if compile_pattern(pattern).search("")] == []
    assert [keyword for keyword in keywords if len(re.sub(r"[\d ]", "", keyword)) < 3] == []


def test_conditions_name_facts_that_exist_and_have_words(catalogue):
    tables = {"cluster": Cluster, "stack": Stack, "workload": Workload}
    known = {f"{name}.{key}" for name, table in tables.items() for key in table.model_fields}
    error_ids = set(catalogue.errors)
    for library in libraries.find_all():
        known |= {f"stack.options.{key}" for key in library.options.model_fields}
        known |= {f"stack.features.{key}" for key in library.features.model_fields}
        error_ids |= {rule.id for rule in library.rules}
    known |= {f"{kind}.{name}" for kind in ("error", "after_timeout") for name in error_ids}
    set_by_lines = {name for fact in catalogue.fact_lines for name in fact.sets}
    known |= {f"run.{name}" for name in BUILT_IN_FACTS} | {name for name in set_by_lines if name.startswith("run.")}
    activities = (name for fact in catalogue.fact_lines if fact.holds == "until_progress" for name in fact.sets)
    known |= {name.replace("run.", "silent_rank.") for name in activities}
    conditions = [
        condition
        for cause in catalogue.causes.values()
        for table in (cause.requires, cause.likelier_with, cause.less_likely_with, cause.explains_only_with)
        for condition in table.items()
    ]
    names = set_by_lines.union(name for name, _ in conditions)
    assert {name for name in names - known if not name.startswith("stack.env.")} == set()
    unworded = {name for name, _ in conditions} - catalogue.fact_words.keys()
    assert {name for name in unworded if not name.startswith(("stack.env.", "stack.options."))} == set()
    assert catalogue.fact_words.keys() <= known
    assert all(SpecifierSet(value) for _, value in conditions if str(value).startswith(("<", ">", "=", "!")))
