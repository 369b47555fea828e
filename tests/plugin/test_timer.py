import pytest

from drafttable_vllm.timer import STEPS_KEPT, Timer


def timed(*steps):
    timer = Timer()
    for each in steps:
        timer.record(each)
    return timer, timer.close_period()


def decode(length, step_ms, size=8):
    return length, size, 0, size, step_ms


def test_like_steps_are_summed_up_and_an_outlier_does_not_move_their_median():
    _, [timing] = timed(*(decode(3, step_ms) for step_ms in (99, 10, 11, 80, 10, 11)))
    assert (timing.length, timing.batch_size, timing.steps, timing.tokens) == (3, 8, 5, 40)
    assert (timing.median_ms, timing.total_ms) == (11, 122)


def test_the_step_that_switches_length_is_the_cost_of_neither():
    _, timings = timed(decode(3, 10), decode(3, 10), decode(1, 50), decode(1, 6), decode(3, 50), decode(3, 10))
    assert {each.length: each.total_ms for each in timings} == {3: 20, 1: 6}


def test_a_step_after_an_idle_gap_is_not_timed():
    _, [timing] = timed(decode(3, 10), decode(3, 0), decode(3, 10))
    assert timing.steps == 1


def test_steps_that_prefill_are_kept_apart_by_how_much():
    _, timings = timed(decode(3, 10), decode(3, 10), (3, 8, 100, 8, 20), (3, 8, 110, 8, 22), (3, 8, 4000, 8, 90))
    assert {each.prefill_tokens: each.median_ms for each in timings} == {0: 10, 105: 21, 4000: 90}


def test_small_batch_sizes_stand_alone_and_large_ones_share_a_band():
    _, timings = timed(*(decode(3, 10, size) for size in (1, 1, 2, 16, 129, 143, 145)))
    assert [each.batch_size for each in timings] == [1, 2, 16, 136, 145]


def test_a_switch_counts_only_once_the_engine_has_come_through_it():
    timer, _ = timed(decode(3, 10), decode(1, 10))
    assert timer.switches == set()
    timer.record(decode(1, 10))
    timer.close_period()
    assert timer.switches == {(3, 1)}


def test_jitter_is_measured_even_with_one_step_in_a_period():
    timer, [first] = timed(decode(3, 500), decode(3, 500))
    timer.record(decode(3, 550))
    [second] = timer.close_period()
    assert (first.jitter, second.period) == (None, first.period + 1)
    assert second.jitter == pytest.approx(0.095, abs=0.001)


def test_memory_is_bounded_if_nobody_collects():
    _, [timing] = timed(*[decode(3, 10)] * (3 * STEPS_KEPT))
    assert timing.steps < STEPS_KEPT
