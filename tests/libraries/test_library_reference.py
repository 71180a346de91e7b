"""The generated reference page, docs/libraries.md."""

from pathlib import Path

import pytest

from epsim import libraries
from epsim.report.library_reference import library_reference


@pytest.fixture(scope="module")
def page():
    return library_reference()


def test_the_page_is_current(page):
    committed = Path(__file__).parents[2] / "docs" / "libraries.md"
    assert committed.read_text() == page, "run: epsim list --markdown > docs/libraries.md"


@pytest.mark.parametrize("name", libraries.names())
def test_every_option_and_feature_has_a_description(name):
    library = libraries.find(name)
    fields = [*library.options.model_fields.items(), *library.features.model_fields.items()]
    assert [key for key, field in fields if not field.description] == []


def test_a_default_is_shown_as_its_value_or_in_the_docstrings_words(page):
    assert "| `max_topk` | 11 | The value of `kNumMaxTopK`" in page
    assert "| `num_rdma_bytes` | the size hint | The size of the RDMA buffer. |" in page


def test_what_is_not_modelled_is_listed_under_its_own_library(page):
    section = page.split("\n## hybrid-ep\n")[1].split("\n## ")[0]
    assert "The fused permute" in section
    assert "Not modelled for nccl" not in page
