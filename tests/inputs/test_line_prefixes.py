"""Tests that every reader gives the same result whatever a launcher or a chat put before each line."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epsim._util.errors import InputError
from epsim._util.pasted_output import clean_pasted_output
from tests.cli.test_bad_input import SCENARIO, TABLE
from tests.inputs.readers.samples import LISTINGS

PREFIXES = [
    "> ",
    "> > ",
    "2026-01-31T12:00:0{n}.123456789Z ",
    "2026-01-31T12:00:0{n}.5+01:00 stdout F ",
    "[pod/decode-0/server] ",
    "[2026-01-31 12:00:0{n}] ",
    "Jan 31 12:00:0{n} gpu7 bash[41]: ",
    "server-1  | ",
    " 3: ",
    "gpu7: ",
    "(RayWorkerWrapper pid=41, ip=10.0.0.7) ",
    "[rank0]:",
    "[1,0]<stdout>:",
]
CONFIG = json.dumps({"hidden_size": 64, "num_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 2}, indent=1)
TEXTS = [*LISTINGS.values(), CONFIG, TABLE, SCENARIO]


def with_prefix(prefix, text):
    return "".join(prefix.format(n=number % 10) + line for number, line in enumerate(text.splitlines(keepends=True)))


@settings(max_examples=25)
@given(st.sampled_from(TEXTS), st.lists(st.sampled_from(PREFIXES), min_size=1, max_size=2, unique=True))
def test_prefixes_do_not_change_what_is_read(inspect, text, prefixes):
    assert inspect(with_prefix("".join(prefixes), text)) == inspect(text)


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_sentence_without_the_prefix_may_come_first(prefix):
    assert clean_pasted_output("Ours is\n" + with_prefix(prefix, TABLE * 2)) == "Ours is\n" + TABLE * 2


def test_dockers_json_log_is_unwrapped(inspect):
    lines = LISTINGS["ibstat"].splitlines(keepends=True)
    records = (json.dumps({"log": line, "stream": "stdout", "time": "0"}, separators=",:") for line in lines)
    assert inspect("\n".join(records)) == inspect(LISTINGS["ibstat"])


@pytest.mark.parametrize("label", ["{}: ", "[pod/decode-{}/server] "])
def test_alternating_lines_of_two_hosts_are_not_read_as_one_host(inspect, label):
    with pytest.raises(InputError, match="keep those of one"):
        inspect("".join(f"{label.format(host)}{line}\n" for line in LISTINGS["ibstat"].splitlines() for host in "01"))


@pytest.mark.parametrize("text", ["serve \\\n> log.txt\n", "name: a\nimage: b\n", "2026-01-31 12:00:00 ; 4\n"])
def test_content_that_looks_like_a_prefix_is_kept(text):
    assert clean_pasted_output(text) == text


@pytest.mark.parametrize("unit", [" ", "\n", "> ", "(a ", "a: ", '{"log":"', "[12:00:00] ", '","stream":"stdout"'])
def test_cleaning_takes_linear_time(unit):
    start = time.process_time()
    clean_pasted_output('{"log":"' * (unit[0] == '"') + unit * 30_000)
    assert time.process_time() - start < 1
