"""Why a pod is not made or does not start. A quota, a policy or a failing mount shows only in events."""

from __future__ import annotations

import re
from collections.abc import Sequence

from drafttable_operator.objects import Object, dig, seconds

BLOCKING = ("FailedCreate", "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
PROGRESS = ("SuccessfulCreate", "SuccessfulAttachVolume", "Pulling", "Pulled")
VAGUE = re.compile(r"failed to sync \w+ cache|Unable to attach or mount volumes")
"""A busy kubelet says the first in passing. The second only sums up other events."""
VAGUE_PATIENCE = 5
"""How often a vague warning must come to count."""
_ONE_TRY = re.compile(r'^\(combined from similar events\): |(?<=pods) "[^"]+"(?= is forbidden)| "[0-9a-f]{64}"')
"""What differs from one try to the next, and would rewrite the status each time."""


def obstacle(events: Sequence[Object]) -> str | None:
    """The latest warning among one object's events, unless the object has got further since."""
    moved_at = max((_last_seen(each) for each in events if each.get("reason") in PROGRESS), default=0)
    current = [each for each in events if each.get("reason") in BLOCKING and _last_seen(each) > moved_at]
    telling = [each for each in current if not VAGUE.search(each.get("message") or "")]
    lasting = [each for each in current if _count(each) >= VAGUE_PATIENCE]
    latest = max(telling or lasting, key=_order, default=None)
    return _ONE_TRY.sub("", latest.get("message") or latest["reason"])[:600] if latest else None


def refusal(events: Sequence[Object]) -> tuple[float, str] | None:
    """Since when a StatefulSet's pods are refused, and why, if none has been made since."""
    made_at = max((_last_seen(each) for each in events if each.get("reason") == "SuccessfulCreate"), default=0)
    failures = [each for each in events if each.get("reason") == "FailedCreate" and _last_seen(each) >= made_at]
    if not failures:
        return None
    latest = max(failures, key=_order)
    first_at = seconds(latest.get("firstTimestamp") or latest.get("eventTime"))
    # A refusal that comes back is counted in its old event, which does not say when it came back.
    return first_at if first_at > made_at else _last_seen(latest), latest.get("message") or ""


def _order(event: Object) -> tuple[float, str]:
    """Times are whole seconds. A name ends with the nanosecond at which the event first came."""
    return _last_seen(event), event["metadata"]["name"]


def _last_seen(event: Object) -> float:
    return seconds(dig(event, "series", "lastObservedTime") or event.get("lastTimestamp") or event.get("eventTime"))


def _count(event: Object) -> int:
    return int(dig(event, "series", "count") or event.get("count") or 1)
