"""The ConfigMap: a replica's bundle, and the operator's record of it."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

from drafttable.bundle import LIVE_FILE, PLUGIN_FILE, PROFILE_FILE, WITHHELD_FILE, Bundle, Live
from drafttable.errors import InputError
from drafttable.profile import Profile
from drafttable_operator import naming
from drafttable_operator.api.spec import DraftTable
from drafttable_operator.objects import Object
from drafttable_operator.record import Record


@dataclass(frozen=True)
class Kept:
    """What must survive from one pass to the next."""

    record: Record = field(default_factory=Record)
    profile: Profile | None = None
    live: Live | None = None


def build_config_map(resource: DraftTable, bundle: Bundle | None, kept: Kept) -> Object:
    data = bundle.files() if bundle else {}
    if kept.profile and PROFILE_FILE not in data:
        data[naming.SET_ASIDE_FILE if bundle else PROFILE_FILE] = kept.profile.to_json()
    if kept.live and LIVE_FILE not in data:
        data[LIVE_FILE] = kept.live.to_json()
    if bundle and (kept.record.config is None or kept.record.halt):
        data[WITHHELD_FILE] = data.pop(PLUGIN_FILE)
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": resource.owned(naming.config_map(resource.name)),
        "data": data | {naming.RECORD_FILE: kept.record.to_json()},
    }


def read_config_map(data: dict[str, str]) -> Kept:
    """Whatever is sound in it. A profile counts only if it is the one that the record describes."""
    record, profile, live = Record(), None, None
    with contextlib.suppress(InputError):
        record = Record.from_json(data.get(naming.RECORD_FILE, ""), naming.RECORD_FILE)
    with contextlib.suppress(InputError):
        profile = Profile.from_json(data.get(PROFILE_FILE) or data.get(naming.SET_ASIDE_FILE, ""), PROFILE_FILE)
    with contextlib.suppress(InputError):
        live = Live.from_json(data.get(LIVE_FILE, ""), LIVE_FILE)
    if not (profile and record.tuned and record.tuned.profile_id == profile.id):
        record, profile = record.replace(tuned=None), None
    return Kept(record, profile, live)
