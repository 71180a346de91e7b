"""Tests the process pool that studies run on: order, errors, and stopping."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from epsim import InputError, UnavailableError, libraries
from epsim.studies import parallel


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    """Makes `parallel_map` use worker processes even on a machine with one core."""
    monkeypatch.setattr(parallel, "_num_cores", lambda: 2)


def test_outputs_come_in_the_order_of_the_items():
    assert list(parallel.parallel_map(str, range(300), "")) == [str(item) for item in range(300)]


def test_a_few_items_run_in_this_process():
    assert list(parallel.parallel_map(lambda _: os.getpid(), range(3), "")) == [os.getpid()] * 3


def test_an_input_error_in_a_worker_is_raised_as_itself():
    with pytest.raises(InputError, match="Did you mean 'nccl'"):
        list(parallel.parallel_map(libraries.find, ["ncll"] * 8, ""))


def test_a_worker_that_dies_raises_unavailable_error():
    with pytest.raises(UnavailableError, match="a worker process was killed"):
        list(parallel.parallel_map(os._exit, [1] * 8, ""))


@pytest.mark.parametrize("ctrl_c", [True, False], ids=["ctrl-c", "parent killed"])
def test_no_worker_outlives_a_stopped_study(ctrl_c):
    """Each job would take an hour, and the pipe closes only when the last process that holds it has exited."""
    script = """
import multiprocessing, os, signal, time
from epsim.studies import parallel
def job(_):
    os.write(1, b"started\\n")
    time.sleep(3600)
signal.signal(signal.SIGINT, signal.default_int_handler)
multiprocessing.set_start_method("fork")
parallel._num_cores = lambda: 1
try:
    with parallel.open_executor() as executor:
        list(parallel.map_unordered(executor, job, range(4), ""))
except KeyboardInterrupt:
    print("stopped")
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as study:
        try:
            assert study.stdout.readline() == "started\n"
            if ctrl_c:
                os.killpg(study.pid, signal.SIGINT)
            else:
                study.kill()
            assert study.communicate(timeout=60)[0] == ("stopped\n" if ctrl_c else "")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(study.pid, signal.SIGKILL)
