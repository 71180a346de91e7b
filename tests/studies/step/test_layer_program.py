"""Tests the layers that run on the engine, against hand arithmetic and against the libraries' own programs."""

from dataclasses import replace

import pytest

from epsim import Scenario, libraries
from epsim.engine.world import World
from epsim.job.compute.number_formats import NVFP4
from epsim.job.compute.step_shape import StepShape
from epsim.job.topology.part_catalogue import load_gpu
from epsim.job.workload.model_presets import MODEL_PRESETS
from epsim.studies.run_summary import simulate_and_summarise
from epsim.studies.step.call_profile import CallProfile
from epsim.studies.step.layer_program import MicroBatch, replay_layers, run_layers
from epsim.studies.step.overlap_schedules import NO_OVERLAP, find_schedule
from epsim.studies.step.simulated_batch import SimulatedBatch
from epsim.studies.step.step_setup import StepSetup
from epsim.studies.step.step_time import SimulatedStep

DECODE = StepShape(phase="decode", batch=64, context=4096)
PREFILL = replace(DECODE, phase="prefill", batch=512)
STAGES_US = {
    "projections": 30,
    "attention": 90,
    "router": 10,
    "shared expert": 20,
    "experts up": 40,
    "experts down": 40,
}


def layer_us(name, dispatch, combine, *, shape=DECODE, family="hopper", compute_sms=132):
    calls, schedule = {"dispatch": dispatch, "combine": combine}, find_schedule(name, shape, family)
    both = dict.fromkeys("AB", STAGES_US), dict.fromkeys("AB", calls)
    return pytest.approx(replay_layers(load_gpu("h100"), schedule, *both, compute_sms)[0])


def hooked(flight_us):
    return CallProfile.of_one_kernel(132, 3, flight_us=flight_us, receive_us=2)


holding = CallProfile.of_one_kernel


@pytest.mark.parametrize(("dispatch_us", "combine_us"), [(10, 10), (70, 10), (10, 150), (200, 300)])
def test_sglangs_decode_hides_a_call_only_behind_the_stages_beside_it(dispatch_us, combine_us):
    """Dispatch hides behind the shared expert and the projections, and combine behind attention and the router."""
    expected_us = 2 * (max(dispatch_us, 20 + 30) + 80 + max(combine_us, 90 + 10) + 2 * (3 + 2))
    assert layer_us("tbo", hooked(dispatch_us), hooked(combine_us)) == expected_us


def test_vllm_hides_each_call_behind_other_stages():
    """The four calls run beside attention (130), the experts (80), both with the shared one (100 and 150)."""
    assert layer_us("dbo", hooked(100), hooked(120)) == 130 + 100 + 120 + 150 + 4 * 5


@pytest.mark.parametrize(("name", "shape"), [("tbo", DECODE), ("tbo", PREFILL), ("dbo", DECODE)])
def test_a_call_that_holds_every_sm_hides_nothing(name, shape):
    assert layer_us(name, holding(132, 25), holding(132, 35), shape=shape) == 2 * (230 + 25 + 35)


def test_a_call_runs_beside_compute_only_if_sms_are_left_for_it():
    calls = holding(20, 50), holding(20, 60)
    assert layer_us("tbo", *calls, shape=PREFILL, compute_sms=112) == 2 * 230
    assert layer_us("tbo", *calls, shape=PREFILL, compute_sms=113) == 2 * (230 + 110)


def test_calls_that_outlast_the_compute_follow_each_other_on_their_stream():
    assert layer_us("tbo", holding(20, 400), holding(20, 500), shape=PREFILL, compute_sms=112) == 2 * 900


@pytest.mark.parametrize(
    ("family", "shape", "hidden_us"),
    [("hopper", DECODE, 20 + 30), ("blackwell", DECODE, 20), ("blackwell", replace(DECODE, weights=NVFP4), 30 + 20)],
)
def test_single_batch_overlap_hides_behind_the_shared_expert_and_most_of_the_down_product(family, shape, hidden_us):
    timed_us = layer_us("sbo", hooked(100), holding(3, 200), shape=shape, family=family, compute_sms=100)
    assert timed_us == 230 + 105 + 200 - hidden_us


@pytest.mark.parametrize(("call_us", "expected_us"), [(50, 3 * 230), (1000, 4 * 1000)])
def test_a_training_layer_takes_three_passes_of_compute_or_four_calls(call_us, expected_us):
    assert layer_us("1f1b", holding(20, call_us), holding(20, call_us), compute_sms=112) == expected_us


def simulated_step(library, mode, shape, overlap, **options):
    workload = {"model": "deepseek-v3", "ep": 16, "mode": mode}
    stack = {"library": library, "options": options}
    scenario = Scenario.parse({"cluster": {"topology": "h100-ib"}, "stack": stack, "workload": workload})
    setup = StepSetup(scenario=scenario, model=MODEL_PRESETS["deepseek-v3"], shape=shape, overlaps=(overlap,))
    return SimulatedStep(*(SimulatedBatch(each, simulate_and_summarise(each.job)) for each in (setup, setup.second)))


def test_the_sum_without_overlap_equals_the_simulation():
    step = simulated_step("deepep-v1", "low_latency", DECODE, "none")
    assert step.plain.layer_us == pytest.approx(step.run_layers(NO_OVERLAP)[0])


@pytest.mark.parametrize(
    ("library", "mode", "shape", "overlap", "hook"),
    [
        ("deepep-v1", "low_latency", replace(DECODE, batch=256, context=512), "tbo", {"return_recv_hook": True}),
        ("deepep-v1", "low_latency", replace(DECODE, batch=256, context=512), "dbo", {"return_recv_hook": True}),
        ("nccl-ep", "low_latency", DECODE, "tbo", {"send_only": True}),
        ("deepep-v1", "normal", PREFILL, "tbo", {}),
        ("deepep-v2", "normal", PREFILL, "dbo", {}),
        ("nccl", "normal", PREFILL, "tbo", {}),
    ],
)
def test_a_replay_on_one_gpu_takes_as_long_as_the_librarys_own_programs_on_every_rank(
    library, mode, shape, overlap, hook
):
    step, job = (
        simulated_step(library, mode, shape, overlap),
        simulated_step(library, mode, shape, overlap, **hook).second.setup.job,
    )
    world, compute_sms = World(job), 132 if hook else 132 - step.second.run.num_sms
    world.call_names = ("dispatch_hook", "dispatch_complete")  # These tell a library that the caller runs its hooks.
    calls = {call.name: call for call in libraries.find(library).protocols[mode](job, world).calls}
    half = MicroBatch(step.second.stage_us(compute_sms / 132), calls)
    own_us, record = run_layers(world, step.fastest.schedule, dict.fromkeys("AB", half), compute_sms)
    assert record.outcome == "ok"
    # NCCL's permutations need every SM, so it matters whether one is launched just before a stage or just after.
    assert step.fastest.layer_us == pytest.approx(own_us, rel=0.15 if library == "nccl" else 0.03)
    assert step.fastest.exposed_us > 0
