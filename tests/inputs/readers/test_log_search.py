"""Finding lines in a log that is read in blocks."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from epsim._util import log_files
from epsim.inputs.readers.log_search import find_lines, find_lines_in_blocks


def test_lines_keep_their_numbers_across_blocks_and_stray_bytes(saved, monkeypatch):
    monkeypatch.setattr(log_files, "_BLOCK_CHARS", 64)
    path = saved(b"a quiet line\n" * 50 + b"caf\xe9 rank 12 TIMEOUT\r\n" + b"more\r" * 30 + b"rank 3 timeout")
    assert [line.number for line in find_lines(path, ["rank 0 timeout"])] == [51, 82]


def test_a_log_with_no_newline_is_searched_across_its_blocks(saved, monkeypatch):
    monkeypatch.setattr(log_files, "_BLOCK_CHARS", 64)
    for before in range(110, 130):
        lines = find_lines(saved("." * before + "rank 3 timeout" + "." * 99), ["rank 0 timeout"])
        assert any("rank 3 timeout" in line.text for line in lines)


@given(st.lists(st.text("abc", max_size=14), max_size=6), st.sets(st.text("abc", min_size=1, max_size=9), max_size=6))
def test_the_keywords_of_each_line_are_those_that_a_plain_search_finds(lines, keywords):
    keywords = frozenset(keywords | {line[1:] for line in lines if line[1:]})
    found = find_lines_in_blocks(Path("run.log"), [(0, "\n".join(lines))], lambda: keywords)
    expected = {number: {keyword for keyword in keywords if keyword in line} for number, line in enumerate(lines)}
    assert {line.number: line.keywords for line in found} == {number: each for number, each in expected.items() if each}
