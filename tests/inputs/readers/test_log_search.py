"""Finding lines in a log that is read in blocks."""

from epsim._util import log_files
from epsim.inputs.readers.log_search import find_lines


def test_lines_keep_their_numbers_across_blocks_and_stray_bytes(saved, monkeypatch):
    monkeypatch.setattr(log_files, "_BLOCK_CHARS", 64)
    path = saved(b"a quiet line\n" * 50 + b"caf\xe9 rank 12 TIMEOUT\r\n" + b"more\r" * 30 + b"rank 3 timeout")
    assert [line.number for line in find_lines(path, ["rank 0 timeout"])] == [51, 82]


def test_a_log_with_no_newline_is_searched_across_its_blocks(saved, monkeypatch):
    monkeypatch.setattr(log_files, "_BLOCK_CHARS", 64)
    for before in range(110, 130):
        lines = find_lines(saved("." * before + "rank 3 timeout" + "." * 99), ["rank 0 timeout"])
        assert any("rank 3 timeout" in line.text for line in lines)
