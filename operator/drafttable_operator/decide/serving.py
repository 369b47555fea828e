"""Which configuration the target's pods should have, and whether it is safe to give it to more of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from drafttable.bundle import Bundle, Live
from drafttable.formats import digest
from drafttable.profile import Profile
from drafttable.replica import ReplicaReport
from drafttable_operator.api.spec import DraftTable
from drafttable_operator.manifests.configmap import Kept
from drafttable_operator.manifests.parts import Image
from drafttable_operator.pods import Pod
from drafttable_operator.record import Halt, Record
from drafttable_operator.workload import Workload

CRASH_LOOP_RESTARTS = 2


@dataclass(frozen=True)
class Source:
    """What a bundle is built from. Building takes a while, so it is done only when this changes."""

    profile: Profile | None
    speculative: dict[str, Any]
    workload_id: str
    generation: int
    canary: str | None
    live: Live | None

    def build(self, resource: DraftTable) -> Bundle:
        spec = resource.spec
        return Bundle.build(
            profile=self.profile,
            table=None if self.profile else spec.table,
            speculative=self.speculative,
            adaptation=spec.adaptation if spec.mode == "Adaptive" and not spec.suspend else None,
            live=self.live,
            engine_id=self.workload_id,
            canary=self.canary,
            allow_length_zero=spec.tuning.allow_length_zero,
            port=spec.server.port,
        )


def choose_source(
    resource: DraftTable, workload: Workload, kept: Kept, referenced: Profile | None, no_job_soon: bool
) -> Source | None:
    """None while there is nothing to serve. `no_job_soon`: no profile is on its way."""
    spec, tuned = resource.spec, kept.record.tuned
    profile, speculative = referenced or kept.profile, spec.overrides
    if tuned and not referenced and tuned.speculative != speculative:
        if tuned.workload_id == workload.id and not no_job_soon and spec.tuning.policy == "OnChange":
            speculative = tuned.speculative  # What was test-booted stays, until the new drafter has been.
        else:
            profile = None  # It describes another drafter.
            no_job_soon = no_job_soon or spec.tuning.policy == "Once"
    # Replicas that have begun to learn go on, even if a Job starts after all.
    learning = no_job_soon or (kept.record.config is not None and not tuned)
    if not (profile or spec.table or (learning and spec.mode == "Adaptive" and not spec.suspend)):
        return None
    return Source(profile, speculative, workload.id, resource.metadata.generation, kept.record.canary, kept.live)


def config_id(resource: DraftTable, bundle: Bundle, workload: Workload, image: Image) -> str:
    """Names everything that could keep a pod from starting."""
    return digest([bundle.plugin.boot_id, workload.id, image.name, resource.spec.server.to_data()])


def watch_over(
    resource: DraftTable,
    record: Record,
    config: str | None,
    test_booted: bool,
    pods: Sequence[Pod],
    reports: Mapping[str, ReplicaReport],
    now: float,
) -> Record:
    """The record, after a look at how the pods that have `config` are doing."""
    if config != record.config:
        record = record.replace(config=config, proven=False, injecting_since=config and now)
    generation = resource.metadata.generation
    halt = record.halt
    if halt and (halt.config, halt.generation) != (config, generation):
        halt, record = None, record.replace(injecting_since=config and now)
    ours = [pod for pod in pods if pod.is_live and pod.injected_by == resource.name]
    if config and not halt:
        # A pod from before a halt was lifted has had its say.
        since = int(record.injecting_since or 0)
        recent = [pod for pod in ours if pod.config == config and pod.created_at >= since]
        halt = _halt(recent, reports, config, generation)

    applied = [pod for pod in ours if pod.name in reports and reports[pod.name].state == "Applied"]
    proven = record.proven or test_booted or any(pod.config == config for pod in applied)
    # A test boot says nothing about an engine of another kind.
    needs_canary = not test_booted or any(report.mismatch for report in reports.values())
    # A stall makes the canary unready, and it must not hand the role on before it has reported why.
    canary = record.canary if needs_canary and any(pod.name == record.canary for pod in ours) else None
    if not canary and needs_canary:
        suited = [pod for pod in applied if not test_booted or reports[pod.name].mismatch]
        canary = min((pod.name for pod in suited), default=None)
    return record.replace(halt=halt, proven=proven, canary=canary)


def _halt(pods: Sequence[Pod], reports: Mapping[str, ReplicaReport], config: str, generation: int) -> Halt | None:
    for pod in pods:
        # A crash that was traced to one transition will not happen again.
        explained = len(reports[pod.name].unsafe_transitions) if pod.name in reports else 0
        if pod.ours_stuck:
            reason, cause = "InjectionFailed", f"pod {pod.name} cannot start: {pod.ours_stuck}"
        elif pod.crashes - explained >= CRASH_LOOP_RESTARTS:
            reason, cause = "CrashLoop", f"vLLM keeps crashing in pod {pod.name}; see its previous log"
        else:
            continue
        message = f"{cause}. New pods no longer get this configuration. Any change to the spec lifts that"
        return Halt(config=config, generation=generation, reason=reason, message=message)
    return None
