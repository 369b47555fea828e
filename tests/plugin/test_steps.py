import pytest

from drafttable_vllm.steps import StepCounter
from tests.plugin.scheduling import step
from tests.support import engine


def counted(*steps, times=None, **facts):
    counter = StepCounter(engine(**facts))
    for index, each in enumerate(steps):
        counter.count(*each, now=times[index] if times else index / 100)
    return counter


def test_each_position_has_its_own_denominator():
    _, counts = counted(step([3, 1, 0], 3), step([1, 0, 1], 1), step([0, 0, 0], 0)).counts()
    assert (counts.accepted, counts.verified) == ([4, 1, 1], [6, 3, 3])
    assert (counts.steps, counts.tokens) == (3, 15)


def test_a_prefill_makes_a_token_but_is_no_draft():
    _, counts = counted(step([2], 3, prompts=[50])).counts()
    assert (counts.tokens, counts.accepted, counts.verified) == (4, [1, 1, 0], [1, 1, 1])


def test_an_empty_step_is_not_counted():
    assert counted(step([], 0)).counts()[1].steps == 0


@pytest.mark.parametrize(("adaptive", "verified"), [(False, [2, 1, 1]), (True, [2, 2, 2])])
def test_vllms_own_count_of_verified_guesses_is_used_unless_it_trims_them(adaptive, verified):
    counter = counted(step([0, 0], 3, verified=[1, 3]), adaptive_verification=adaptive)
    assert counter.counts()[1].verified == verified


def test_an_n_gram_step_without_a_match_counts_as_a_miss():
    counter = counted(step([], 0, length=3, prompts=[9, 9]), step([2, 0], [2, 0], length=3), method="ngram")
    counts = counter.counts()[1]
    assert (counts.accepted, counts.verified) == ([1, 1, 0], [2, 2, 2])


def test_a_step_takes_the_time_since_the_one_before_and_knows_its_prefill():
    counter = counted(step([0], 3), step([0], 3), step([0], 3, prompts=[100]), times=[5, 5.01, 5.04])
    timings = counter.timer.close_period()
    assert [(each.batch_size, each.prefill_tokens, each.median_ms) for each in timings] == [(1, 0, 10), (2, 100, 30)]


@pytest.mark.parametrize("between", [step([], 0), step([0], 3)], ids=["with an empty step", "without"])
def test_an_idle_gap_is_no_cost(between):
    arrival = step([], 0, length=3, prompts=[20])
    counter = counted(step([0], 3), between, arrival, step([0], 3), times=[0, 0.01, 60, 60.01])
    assert {each.median_ms for each in counter.timer.close_period()} == {10}


def test_the_microbatches_of_a_pipeline_are_counted_but_not_timed():
    counter = counted(*[step([1], 3)] * 5, pipeline_parallel=2)
    assert counter.counts()[1].accepted == [5, 0, 0]
    assert counter.timer.close_period() == []


def test_the_tuner_gets_only_held_decode_steps():
    counter = StepCounter(engine())
    counter.timings = {}
    steps = [step([0], 3), step([0], 3), step([0], 3, length=1), step([0], 1), step([0], 1, prompts=[9])]
    for index, each in enumerate(steps):
        counter.count(*each, now=index / 100)
    assert counter.timings == {1: {3: [10], 1: [10]}}
