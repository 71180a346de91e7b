"""How benchmarks/error_coverage finds messages in source code, and what it says that the user sees."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    from error_coverage.native_messages import find_native_messages
    from error_coverage.python_messages import find_python_messages
    from error_coverage.sources import UpstreamSource, read_sources

TEMPLATES = {
    "CHECK": "{file}:{line}: failed {code0} {stream}",
    "JUMP(?:_IF)?": "{file_name}: {printf1}",
    r"LOG(?=\(ERR)": "{braces1}",
    "panic!": "{braces0}",
    "throw std::runtime_error": "RuntimeError: {text0}",
    "printf": "{printf0}",
}


def printed(code, path="a.cc"):
    return [message.printed for message in find_native_messages(code, path, f"/src/{path}", TEMPLATES)]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("\nCHECK(f(a, b) >\n    0);", ["/src/a.cc:2: failed f(a, b) > 0"]),
        ('CHECK(n) << "got " << n << std::endl;', ["/src/a.cc:1: failed n got 7"]),
        (
            'JUMP_IF(x, "a, (b" " %5.*s %" PRIu64 "%%: %s\\n", w, s, n, strerror(errno));',
            ["a.cc: a, (b value 7%: Invalid argument"],
        ),
        ('JUMP(x, "no %s", big ? "GPU" : "NIC");', ["a.cc: no GPU"]),
        ('LOG(ERR, "rank {} left", r); LOG(INFO, "rank {} came", r);', ["rank 7 left"]),
        ('throw std::runtime_error("rank " + std::to_string(r) + " left");', ["RuntimeError: rank 7 left"]),
        (
            'stringstream s; s << "no " << name; s << "!"; throw std::runtime_error(s.str());',
            ["RuntimeError: no value!"],
        ),
        ('printf("step %d", i); printf("stuck at %d", i); trap();', ["stuck at 7"]),
        ('printf("open failed");', ["open failed"]),
        ('// CHECK(a);\n/* CHECK(b); */ puts("CHECK(c)"); MY_CHECK(d);', []),
        ('#define CHECK(c) \\\n  printf("failed " #c)\nCHECK(a);', ["/src/a.cc:3: failed a"]),
    ],
)
def test_a_native_message_is_rendered_as_it_prints(code, expected):
    assert printed(code) == expected


def test_rust_has_lifetimes_and_named_fields_and_its_tests_are_left_out():
    code = """fn f<'a>(x: &'a str) { panic!("bad {count} of {:?}", path) }\n#[cfg(test)]\nfn t() { panic!("test") }"""
    assert printed(code, "a.rs") == ["bad 7 of value"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text("ab ,;()[]{}+<'/*", max_size=20))
def test_punctuation_in_a_string_is_only_text(text):
    assert printed(f'JUMP(f(x, y), "<{text}>"); CHECK(z);') == [f"a.cc: <{text}>", "/src/a.cc:1: failed z"]


def test_python_statements_come_with_their_traceback():
    code = """
def send(x):
    assert x.dim() == 2
    text = f"{x.size} rows " + "are too many"
    try:
        raise ValueError(text)
    except ValueError as error:
        raise error

@abstractmethod
def receive():
    raise NotImplementedError
"""
    assertion, error = find_python_messages(code, "a.py", "/lib/a.py")
    assert assertion.summary == "assert x.dim() == 2"
    assert assertion.printed.endswith('  File "/lib/a.py", line 3, in send\n    assert x.dim() == 2\nAssertionError')
    assert error.printed.endswith("line 6, in send\n    raise ValueError(text)\nValueError: 7 rows are too many")


def test_a_source_counts_each_message_once_and_only_in_its_files(tmp_path):
    files = {
        "lib/a.cc": "assert(n > 0);\nassert(n > 0);\nthrow std::runtime_error(other.what());",
        "lib/test_a.cc": "assert(in_test);",
        "args.py": "assert a, 'bad dispatcher'\nassert b, 'bad tokenizer'",
    }
    for name, code in files.items():
        (tmp_path / "up" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "up" / name).write_text(code)
    source = UpstreamSource("up", "1", "up", ["lib/*"], {"*/test_*": "Tests."}, {"args.py": "dispatcher"}, ["c"])
    assert [(each.path, each.line) for each in source.distinct_messages(tmp_path)] == [("args.py", 1), ("lib/a.cc", 1)]


def test_a_missing_checkout_is_an_error_and_not_an_empty_list(tmp_path):
    for source in read_sources():
        with pytest.raises(FileNotFoundError, match=source.name):
            source.distinct_messages(tmp_path)
