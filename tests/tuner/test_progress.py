from types import SimpleNamespace

import pytest

from drafttable_tuner import progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    return clock


def run(clock, planned, happened, gpus=2):
    seen = []
    tracker = progress.Tracker(planned, gpus, seen.append)
    for phase, seconds in happened:
        tracker.begin(phase)
        for _ in range(seconds):
            clock.now += 1
            tracker.update()
    tracker.begin("")
    return tracker, seen


def test_the_percentage_never_falls_and_is_100_only_at_the_end(clock):
    crashed = [("Booting", 400), ("Transitions", 5), ("Booting", 30), ("Transitions", 5), ("StepTimes", 100)]
    tracker, seen = run(clock, ["Booting", "Transitions", "StepTimes"], crashed)
    percents = [each.percent for each in seen]
    assert percents == sorted(percents)
    assert (percents[0], percents.count(100), seen[-1].phase) == (0, 1, "Done")
    assert tracker.seconds == {"Booting": 430, "Transitions": 10, "StepTimes": 100}
    assert seen[-1].gpu_minutes_spent == seen[-1].gpu_minutes_expected == 18


def test_later_boots_are_expected_to_take_as_long_as_the_first(clock):
    _, seen = run(clock, ["Booting", "StepTimes", "Booting"], [("Booting", 600), ("StepTimes", 0)])
    assert seen[-2].gpu_minutes_expected == 2 * (600 + 45 + 600) / 60
