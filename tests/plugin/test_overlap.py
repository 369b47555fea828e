"""Attribution, judged against a simulated host and device that run vLLM's loop and know nothing of the plugin."""

import random
from statistics import fmean, median

import pytest

from drafttable_vllm.overlap import Output, Overlap
from drafttable_vllm.timer import Inferred, Timer

PROMPT = 600
BATCH_SIZE = 8
FETCH_MS = 0.1
GRAPHS = {"decode": (2, 8), "prefill": (20, 12)}
"""The milliseconds that the host takes to launch a step, and the device to run it."""
LONG_PREFILL = {"decode": (2, 8), "prefill": (20, 60)}
DEVICE_BOUND = {"decode": (2, 30), "prefill": (20, 60)}
EAGER = {"decode": (15, 4), "prefill": (20, 12)}
ENGINES = pytest.mark.parametrize("costs", [GRAPHS, LONG_PREFILL, DEVICE_BOUND, EAGER], ids=str)
WORKERS = pytest.mark.parametrize("in_process", [True, False], ids=["in-process", "tensor-parallel"])


def outputs(kinds, costs, in_process, noise=0, ahead=1):
    """What the scheduler sees. The device starts on a step halfway through its launch, and cannot end it before."""
    draw, read_at, ends, launched_at, seen = random.Random(0), 0, [0], 0, []
    for index in range(len(kinds) + ahead):
        if index < len(kinds):
            host_ms, device_ms = (each * draw.lognormvariate(0, noise) for each in costs[kinds[index]])
            begun = max(read_at, launched_at)
            launched_at = begun + host_ms
            started = begun if kinds[index] == "prefill" else begun + host_ms / 2
            ends.append(max(max(ends[-1], started) + device_ms, launched_at))
        if index >= ahead:
            asked_at = max(launched_at, read_at) if in_process else read_at
            before, read_at = read_at, max(asked_at + FETCH_MS, ends[index - ahead + 1])
            prefill_tokens = PROMPT * (kinds[index - ahead] == "prefill")
            waited_ms = read_at - asked_at if in_process else None
            seen.append(Output(3, BATCH_SIZE, prefill_tokens, BATCH_SIZE, read_at - before, waited_ms))
    return seen


def booked(seen, ahead=1):
    return list(filter(None, map(Overlap(ahead).add, seen)))


def measured(steps, prefill_tokens):
    return [ms for _, _, tokens, _, ms in steps if tokens == prefill_tokens and not isinstance(ms, Inferred)]


def traffic(prefill_share, steps=2000):
    draw = random.Random(1)
    return ["decode"] * 8 + ["prefill" if draw.random() < prefill_share else "decode" for _ in range(steps)]


@WORKERS
@pytest.mark.parametrize("ahead", [1, 2])
def test_a_slow_launch_is_booked_on_the_step_that_was_launched(in_process, ahead):
    kinds = ["decode"] * 8 + ["prefill"] + ["decode"] * 8
    steps = booked(outputs(kinds, {"decode": (2, 8), "prefill": (3000, 12)}, in_process, ahead=ahead), ahead)
    assert measured(steps, PROMPT) == [pytest.approx(3000, abs=20)]
    assert max(measured(steps, 0)) < 15


@WORKERS
@ENGINES
@pytest.mark.parametrize("prefill_share", [0.1, 0.5, 0.8])
def test_a_decode_step_costs_the_same_among_prefills_and_they_are_charged_the_rest(costs, in_process, prefill_share):
    def run(kinds):
        return outputs(kinds, costs, in_process, noise=0.02)

    kinds = traffic(prefill_share)
    alone_ms = fmean(each.interval_ms for each in run(["decode"] * len(kinds)))
    seen = run(kinds)
    added_ms = (sum(each.interval_ms for each in seen) - alone_ms * kinds.count("decode")) / kinds.count("prefill")
    steps = booked(seen)
    assert median(measured(steps, 0)) == pytest.approx(alone_ms, rel=0.02)
    assert fmean(measured(steps, PROMPT)) == pytest.approx(added_ms, rel=0.03)
    assert len(measured(steps, PROMPT)) > 0.95 * kinds.count("prefill")
    assert len(measured(steps, 0)) >= 10


@WORKERS
def test_every_step_of_an_engine_that_is_always_host_bound_is_measured(in_process):
    steps = booked(outputs(["decode"] * 50, EAGER, in_process))
    assert measured(steps, 0)[1:-1] == pytest.approx([15] * 47, rel=0.01)


@WORKERS
@ENGINES
def test_the_sidecar_hears_of_every_step_and_every_millisecond(costs, in_process):
    seen, timer = outputs([*traffic(0.8, 500), "decode", "decode", "decode"], costs, in_process, noise=0.05), Timer()
    for each in booked(seen):
        timer.record(each)
    timings = timer.close_period()
    heard = seen[1:-1]  # The first step's length was drafted by none before it, and the last is still open.
    assert sum(each.steps for each in timings) == len(heard)
    assert sum(each.steps for each in timings if each.prefill_tokens) == sum(each.prefill_tokens > 0 for each in heard)
    assert sum(each.total_ms for each in timings) == pytest.approx(sum(each.interval_ms for each in heard))
    assert [(each.prefill_tokens, each.jitter) for each in timings if not each.median_ms] == [(0, None)]


def test_a_prefill_whose_launch_was_quick_and_whose_end_was_hidden_is_not_measured():
    decode = Output(3, 8, 0, 8, 8, 6)
    steps = booked([decode, decode, Output(3, 8, 30, 8, 20, 0.1), Output(3, 8, PROMPT, 8, 50, 48), decode])
    assert (measured(steps, 30), measured(steps, PROMPT)) == ([], [62])


def test_an_idle_spell_is_passed_on_to_no_step():
    steps = booked([Output(3, 1, 9, 1, 0, 0.1), Output(3, 2, PROMPT, 2, 50, 48), Output(0, 0, 0, 0, 0)])
    assert [each[-1] for each in steps] == [0, 50]
