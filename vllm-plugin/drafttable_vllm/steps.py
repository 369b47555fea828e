"""Counts and times the engine's steps. This runs on the step path: no I/O, and no Python loop over requests."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from drafttable.formats import Counts, Engine
from drafttable_vllm.depths import DepthCounter, at_least
from drafttable_vllm.support import MAY_ABSTAIN
from drafttable_vllm.timer import Timer

SAMPLES_KEPT = 256

Timings = dict[int, dict[int, list[float]]]


def _tally(lengths: Iterable[int]) -> dict[int, int]:
    """As `Counter`, in half the time. A length fits in a byte."""
    rest, tally = bytes(lengths), {}
    while rest:
        tally[rest[0]] = rest.count(rest[0])
        rest = rest.translate(None, rest[:1])
    return tally


class StepCounter:
    def __init__(self, engine: Engine) -> None:
        self._max_length = max_length = engine.max_length
        self._may_abstain = engine.method in MAY_ABSTAIN
        self._trims_drafts = engine.adaptive_verification
        self._has_steps = engine.pipeline_parallel == 1  # A pipeline reports microbatches instead.
        self._graph_tokens = engine.graph_tokens or math.inf
        self._mixed_graph_tokens = engine.mixed_graph_tokens or math.inf
        self._preemptions = 0
        self._mixed = 0
        self._oversize = 0
        self._steps = 0
        self._tokens = 0
        # Histograms: how many drafts had exactly this many guesses accepted, or verified.
        self._accepted = [0] * (max_length + 1)
        self._verified = [0] * (max_length + 1)
        self._last_at = 0.0
        self._last_length = 0
        self.batch_size = 0
        self.timer = Timer()
        self.timings: Timings | None = None
        self.depths: DepthCounter | None = None

    def count(self, scheduled: Any, output: Any, now: float) -> None:
        """Call before the scheduler sees the output, because it cuts sampled tokens at a stop."""
        tokens_by_request = scheduled.num_scheduled_tokens
        batch_size = len(tokens_by_request)
        if batch_size:
            drafts = scheduled.scheduled_spec_decode_tokens
            draft_lengths = _tally(map(len, drafts.values()))
            tokens = self._count_sampled(output.sampled_token_ids or ())
            self._count_verified(tokens_by_request, draft_lengths, output)
            if self.depths is not None:
                self.depths.count(scheduled, output)
            length, arrivals = scheduled.num_spec_tokens_to_schedule, len(scheduled.scheduled_new_reqs)
            guesses = sum(size * count for size, count in draft_lengths.items())
            prefill_tokens = max(scheduled.total_num_scheduled_tokens - batch_size - guesses, 0) + arrivals
            step_ms = 1000 * (now - self._last_at)
            # Unless some request goes on from the step before, the engine may have been idle in between.
            timed = self._has_steps and self.batch_size > 0 and batch_size > arrivals
            self.timer.record((length, batch_size, prefill_tokens, tokens, step_ms if timed else 0))
            timings = self.timings
            # A step verifies the previous step's length and drafts its own. Only if both are the same, and
            # nothing was prefilled, is its time the time of that length.
            held = batch_size == self.batch_size and length == self._last_length
            if timings is not None and held and not prefill_tokens:
                samples = timings.setdefault(batch_size, {}).setdefault(length, [])
                if len(samples) < SAMPLES_KEPT:
                    samples.append(round(step_ms, 4))
            self._last_length = length
            self._mixed += prefill_tokens > 0
            graph_tokens = self._mixed_graph_tokens if prefill_tokens else self._graph_tokens
            self._oversize += scheduled.total_num_scheduled_tokens > graph_tokens
            self._steps += 1
            self._tokens += tokens
        self._preemptions += len(scheduled.preempted_req_ids or ())
        self.batch_size = batch_size
        self._last_at = now

    def _count_sampled(self, sampled: Any) -> int:
        tokens = 0
        for size, requests in _tally(map(len, sampled)).items():
            if size:
                tokens += size * requests
                self._accepted[min(size - 1, self._max_length)] += requests
        return tokens

    def _count_verified(self, tokens_by_request: dict[str, int], draft_lengths: dict[int, int], output: Any) -> None:
        verified = getattr(output, "num_verified_tokens_per_req", None)
        # A guess that adaptive verification trims gains nothing, so there it has to count as a miss.
        if verified is not None and not self._trims_drafts:
            draft_lengths = _tally(verified)
        elif self._may_abstain:
            # A step without a match gains nothing, so it has to count as a miss at the length on offer.
            decoding = sum(draft_lengths.values()) + list(tokens_by_request.values()).count(1)
            draft_lengths = {max([self._last_length, *draft_lengths]): decoding}
        for size, requests in draft_lengths.items():
            self._verified[min(size, self._max_length)] += requests

    def counts(self) -> tuple[float, Counts]:
        """When the last step ended, and the totals then."""
        accepted, verified = at_least(self._accepted), at_least(self._verified)
        totals = Counts(self._steps, self._tokens, accepted, verified, self._preemptions, self._mixed, self._oversize)
        return self._last_at, totals
