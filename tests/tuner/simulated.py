"""The survey against simulated step times, with the noise that has been seen on real GPUs."""

import numpy as np

from drafttable.costs import Costs
from drafttable.planner import losses, plan
from drafttable.profile import Profile
from drafttable_tuner.held import DWELL_STEPS, ENOUGH_SAMPLES
from drafttable_tuner.survey import Survey
from tests.support import PUBLISHED, profile

OUTLIERS = 7 / 84
"""On an H200, this share of cells came out 16% to 43% too high; other runs had cells twice too high."""
JITTER = 0.01
DRIFT = 0.04
"""Of a whole visit."""


def truths():
    """The published profiles, and a 4B model up to batch 256 with a cliff at 512 tokens a step."""
    sizes = list(range(1, 257))
    step_ms = {
        k: [4.0 + 0.22 * k + 0.0125 * size * (k + 1) + 30 * (size * (k + 1) > 512) for size in sizes] for k in range(4)
    }
    cliff = Profile(batch_sizes=sizes, step_ms=step_ms, acceptance=[0.66, 0.4, 0.23])
    return {name: profile(name) for name in PUBLISHED} | {"cliff": cliff}


def survey(truth, seed):
    """The profile that a tuning run would give, and the seconds of steps that it would take."""
    costs, random = Costs.of(truth), np.random.default_rng(seed)
    run, seconds = Survey(costs.max_batch_size, truth.acceptance), 0
    steps = DWELL_STEPS * -(-ENOUGH_SAMPLES // (DWELL_STEPS - 1))
    while sizes := run.next_round():
        for size in sizes:
            true = costs.step_ms[:, size - 1]
            high = np.where(random.random(len(true)) < 0.2, 2, random.uniform(1.16, 1.43, len(true)))
            noise = np.where(random.random(len(true)) < OUTLIERS, high, 1) * random.normal(1, JITTER, len(true))
            visit = true * noise * random.normal(1, DRIFT)
            run.record(size, dict(zip(costs.lengths, visit.tolist(), strict=True)), steps * visit.sum() / 1000)
            seconds += steps * visit.sum() / 1000
    return run.profile(), run.spent, seconds


def true_loss(truth, measured):
    """At each batch size, what the table made from `measured` really gives up."""
    costs = Costs.of(truth)
    return costs.along(plan(Costs.of(measured), truth.acceptance), losses(costs, truth.acceptance))
