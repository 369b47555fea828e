"""The loop around the control policy: look, decide, patch, report."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from drafttable.bundle import Bundle
from drafttable.costs import Costs
from drafttable.errors import InputError
from drafttable.formats import Address, Boot, Control, Counts, Engine, Report
from drafttable.graphs import within_reach
from drafttable.model import Stored
from drafttable.policy import Policy, State
from drafttable.replica import ReplicaReport, ReplicaState
from drafttable.rundir import RunDir, write_atomically
from drafttable.table import Table
from drafttable_sidecar.config import Config
from drafttable_sidecar.observer import Observer

STALE_S = 30
"""A report older than this is from an engine that has stopped."""
CONFIRM_S = 10
"""The engine gets this long to pick up a new table before the replica counts as not following."""

logger = logging.getLogger(__name__)


class Saved(Stored):
    """What a restarted sidecar goes on from."""

    bundle_id: str
    state: State


@dataclass
class _Adapting:
    key: tuple[str, Engine]
    policy: Policy
    state: State


class Controller:
    def __init__(self, config: Config, run_dir: RunDir, scrape: Callable[[Address, int], Counts | None]) -> None:
        self._config = config
        self._run_dir = run_dir
        self._scrape = scrape
        self._state_path = run_dir.path / "state.json"
        self._observer = Observer()
        self._adapting: _Adapting | None = None
        self._confirmed_at = float("-inf")
        self.report = ReplicaReport(state="Starting", message="the sidecar has just started")

    def tick(self, now: float) -> None:
        bundle, boot = self._config.current(), self._run_dir.read_boot()
        reports = [each for each in self._run_dir.read_reports() if now - each.written_at < STALE_S]
        problem = (boot and boot.problem) or next((each.problem for each in reports if each.problem), None)
        if problem:
            self._say("Inactive", problem.message, reason=problem.reason, boot_id=boot and boot.boot_id)
        elif not boot:
            self._say("Starting", "vLLM has not loaded the plugin")
        elif not reports:
            self._say("Starting", "vLLM is starting")
        elif not bundle:
            self._say("Starting", "the ConfigMap cannot be read, so the table stays as it is")
        else:
            self._control(bundle, boot, reports, now)

    def _control(self, bundle: Bundle, boot: Boot, reports: list[Report], now: float) -> None:
        engine = reports[0].engine
        same_boot = boot.boot_id == bundle.plugin.boot_id
        adapting = self._adapt(bundle, boot, reports, now) if same_boot else None
        control = adapting.policy.control(adapting.state) if adapting else Control(bundle.table)
        # A table for another drafter would be a guess, so such an engine keeps the one it has.
        if same_boot and self._run_dir.read_control() != control:
            self._run_dir.write_control(control)
        if all(report.control_id == control.id for report in reports):
            self._confirmed_at = now

        wanted = bundle.table.resized(engine.max_batch_size)
        state: ReplicaState = "Applied"
        message = ""
        if not same_boot:
            state, message = "NeedsRestart", "vLLM was started with other speculative settings"
        elif wanted.max_length <= engine.max_length and wanted != _fitted(wanted, engine):
            state, message = "NeedsRestart", "vLLM has no graphs for some of the table's lengths"
        elif now - self._confirmed_at > CONFIRM_S:
            state, message = "Starting", "vLLM has not picked up the table yet"
        learned: dict[str, Any] = {}
        if adapting:
            learned = {
                "acceptance": [round(rate, 4) for rate in adapting.state.estimate.rates()],
                "acceptance_source": self._observer.source,
                "reviews": adapting.state.reviews,
                "corrections": adapting.state.corrections,
                "changes": adapting.state.changes,
            }
        self._say(
            state,
            message,
            bundle_id=bundle.id,
            boot_id=boot.boot_id,
            profile_id=bundle.profile and bundle.profile.id,
            vllm_version=engine.vllm_version[:64],
            table=reports[0].table,
            batch_size=max(report.batch_size for report in reports),
            **learned,
        )

    def _adapt(self, bundle: Bundle, boot: Boot, reports: list[Report], now: float) -> _Adapting | None:
        engine = reports[0].engine
        if not self._adapting or self._adapting.key != (bundle.id, engine):
            self._adapting = self._start(bundle, engine)
        if not (adapting := self._adapting):
            return None
        # Under adaptive verification vLLM's denominator leaves out the guesses it trimmed.
        scraped = None
        if boot.address and not engine.adaptive_verification:
            scraped = self._scrape(boot.address, engine.max_length)
        before = adapting.state
        adapting.state = adapting.policy.advance(before, self._observer.observe(reports, scraped), now)
        if adapting.state.reviews != before.reviews:
            write_atomically(self._state_path, Saved(bundle_id=bundle.id, state=adapting.state).to_json())
        if adapting.state.table != before.table:
            logger.info("the table is now %s: %s", adapting.state.table, adapting.state.changes[-1].reason)
        return adapting

    def _start(self, bundle: Bundle, engine: Engine) -> _Adapting | None:
        profile, adaptation = bundle.profile, bundle.sidecar.adaptation
        if not (profile and adaptation):
            return None
        costs = Costs.of(profile, engine.reach, engine.max_batch_size)
        if not costs.usable.any(axis=0).all():
            return None
        policy = Policy(costs, adaptation)
        state = self._saved(bundle)
        if not state:
            live = bundle.live
            fits = live and live.profile_id == profile.id and len(live.acceptance) == len(profile.acceptance)
            table, acceptance = (live.table, live.acceptance) if live and fits else (bundle.table, profile.acceptance)
            state = policy.start(table, acceptance)
        table = within_reach(state.table, costs.reach, engine.max_batch_size)
        return _Adapting((bundle.id, engine), policy, state.replace(table=table))

    def _saved(self, bundle: Bundle) -> State | None:
        try:
            saved = Saved.from_json(self._state_path.read_bytes(), self._state_path.name)
        except (OSError, InputError):
            return None
        return saved.state if saved.bundle_id == bundle.id else None

    def _say(self, state: ReplicaState, message: str, **fields: Any) -> None:
        if (state, message) != (self.report.state, self.report.message):
            logger.info("%s%s", state, f": {message}" if message else "")
        self.report = ReplicaReport(state=state, message=message, **fields)


def _fitted(table: Table, engine: Engine) -> Table:
    return within_reach(table, engine.reach, engine.max_batch_size)
