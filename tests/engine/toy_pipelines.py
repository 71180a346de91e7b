"""Builds and runs pipelines that send 100 tokens to rank 2 of a three-rank `toy_world`."""

import numpy as np
import pytest

from epsim.protocol import Buffer, Consume, Legs, Payload, Pipeline, RunPipeline, Stage
from tests.helpers import ints, play, toy_world

on_both_ring_models = pytest.mark.parametrize("by_chunk", [False, True], ids=["as_flows", "by_chunk"])


def rdma_stage(source, target, token_bytes=1000, **settings):
    """Returns a stage with one ring, which carries all 100 tokens."""
    return Stage(Legs(ints(0), ints(source), ints(target), ints(100)), token_bytes, via_nic=True, **settings)


def run_pipeline(by_chunk, stages, absent=()):
    """Runs the stages on every rank except those in `absent`. Rank 2 must read each token."""
    inbox = Buffer("inbox")
    pipeline = Pipeline("tokens", stages, channels=1, cargo=Payload(inbox, np.arange(100), np.zeros(100, int)))
    programs = [[] if rank in absent else [RunPipeline(pipeline), Consume(inbox)] for rank in range(3)]
    return play(toy_world(3, by_chunk=by_chunk), *programs, destinations=[2] * 100)
