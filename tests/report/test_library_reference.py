"""The generated reference page, docs/libraries.md."""

import re
from pathlib import Path

import pytest

from epsim import libraries
from epsim.formats.validation import StrictModel
from epsim.report.library_reference import library_reference


@pytest.fixture(scope="module")
def page():
    return library_reference()


def section(page, library_name):
    return page.split(f"\n## {library_name}\n")[1].split("\n## ")[0]


def test_the_page_is_current(page):
    committed = Path(__file__).parents[2] / "docs" / "libraries.md"
    assert committed.read_text() == page, "run: epsim list --markdown > docs/libraries.md"


@pytest.mark.parametrize("name", libraries.names())
def test_every_option_and_feature_has_a_meaning(page, name):
    library = libraries.find(name)
    for key in [*library.options.model_fields, *library.features.model_fields]:
        assert re.search(rf"^\| `{key}` \| [^|]* \| \S[^|]* \|$", section(page, name), re.MULTILINE), key


def test_docstrings_are_read_only_for_the_page(page):
    """Reading them whenever a model is defined would slow every command."""
    assert "use_attribute_docstrings" not in StrictModel.model_config
    assert libraries.find("deepep-v1").options.model_fields["num_sms"].description is None


def test_a_default_is_shown_as_its_value_or_in_the_docstrings_words(page):
    assert "| `max_topk` | 11 | The value of `kNumMaxTopK`" in page
    assert "| `num_rdma_bytes` | the size hint | The size of the RDMA buffer. |" in page


def test_what_is_not_modelled_is_listed_under_its_own_library(page):
    assert "The fused permute" in section(page, "hybrid-ep")
    assert "The fused permute" not in section(page, "nccl")
