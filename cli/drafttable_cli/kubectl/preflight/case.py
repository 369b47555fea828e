"""What is being checked, and the form of an answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from drafttable_cli import manifests
from drafttable_cli.kubectl.cluster import Cluster
from drafttable_operator.api.spec import DraftTable, Spec
from drafttable_operator.objects import Object
from drafttable_operator.workload import Workload

Word = Literal["yes", "no", "unknown"]
Answer = tuple[Word, str]


class Point(NamedTuple):
    name: str
    answer: Word
    message: str


@dataclass(frozen=True)
class Case:
    cluster: Cluster
    resource: DraftTable
    manifest: Object | None = None
    """The resource as it was written, if it came from a file."""
    files: Sequence[Object] = ()
    """Objects that will be applied with it. They count before the cluster's."""
    is_bare: bool = False
    """Only a workload was named, and `resource` holds the defaults."""
    is_tuned: bool = False
    """It is in the cluster, and no Job is due."""

    def in_files(self, kind: str, name: str) -> Object | None:
        return manifests.find(self.files, kind, name, self.resource.namespace)

    def find(self, kind: str, name: str) -> Object | None:
        return self.in_files(kind, name) or self.cluster.get(f"{kind.lower()}s", name)


def why_no_job(spec: Spec, workload: Workload | None) -> str | None:
    obstacles = {
        "spec.profileRef is set": spec.profile_ref,
        "spec.tuning.policy is Never": spec.tuning.policy == "Never",
        "a replica spans several pods": workload and workload.pods_per_replica > 1,
        "spec.suspend is set": spec.suspend,
    }
    return " and ".join(obstacle for obstacle, holds in obstacles.items() if holds) or None
