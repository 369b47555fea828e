"""Merges what the replicas have learned into the one record that new replicas start from."""

from __future__ import annotations

from collections.abc import Sequence

from drafttable.bundle import Bundle, Live
from drafttable.costs import Costs
from drafttable.policy import is_outdated
from drafttable.replica import ReplicaReport


def merge(bundle: Bundle, reports: Sequence[ReplicaReport]) -> Live | None:
    """The fleet's record after these reports. It equals `bundle.live` unless something material changed.

    The middle replica by acceptance speaks for the fleet, which leaves out one that has gone astray.
    """
    live, profile = bundle.live, bundle.profile
    if not (live and profile):
        return live
    learned = [
        (report.acceptance, report.table)
        for report in reports
        if report.state == "Applied" and report.bundle_id == bundle.id and report.reviews
        if report.table and report.acceptance and len(report.acceptance) == len(profile.acceptance)
    ]
    if not learned:
        return live
    acceptance, table = sorted(learned, key=lambda each: sum(each[0]))[len(learned) // 2]
    stored = live.table.resized(table.max_batch_size)
    # While some replica still runs the stored table, the others differing is not news by itself.
    in_use = any(other == stored for _, other in learned)
    if table == stored or (in_use and not is_outdated(stored, Costs.of(profile), acceptance)):
        return live
    return live.replace(table=table, acceptance=acceptance)
