"""Whether a server that exchanges KV cache with others still can, with the DraftTable's drafter.

NIXL's handshake hashes a model drafter, so prefill and decode must run the same one. A DraftTable changes one role.
"""

from __future__ import annotations

import re

from drafttable_cli.kubectl.preflight.case import Answer, Case, why_no_job
from drafttable_cli.kubectl.preflight.launch import Launch
from drafttable_operator.workload import Workload
from drafttable_vllm.drafters import HASHED_KEYS, MODEL_FREE

PEER = re.compile("nixl|kv_producer|kv_consumer", re.IGNORECASE)
"""The signs by which the plugin, too, tells another server from a cache that this one offloads to."""
CAUSE = "With KV transfer, every request fails unless prefill and decode run the same model drafter"
REMEDY = "Name the drafter in the --speculative-config of both roles and not in spec.speculative"


def same_drafter(case: Case, workload: Workload, launch: Launch) -> Answer | None:
    """None where KV transfer plays no part."""
    spec = case.resource.spec
    change = _change(spec.overrides, launch)
    has_peer = bool(PEER.search(launch.text))
    is_own_cache = "kv_both" in launch.text and not has_peer and launch.shows_all_flags
    if not launch.has_kv_transfer or is_own_cache:
        if change and not launch.shows_all_flags:
            return "unknown", f"a script, a variable or a file may turn on KV transfer. {CAUSE}. {REMEDY}"
        return None
    if change:
        if not has_peer:
            return "unknown", f"spec.speculative {change}, and the connector may be NIXL. {CAUSE}. {REMEDY}"
        if launch.hides_drafter:
            return "unknown", f"spec.speculative may change a drafter that does not show. {CAUSE}. {REMEDY}"
        return "no", f"spec.speculative {change} on this role alone. {CAUSE}. {REMEDY}"
    if _may_have_model(launch) and (spec.profile_ref or (spec.tuning.verify and not why_no_job(spec, workload))):
        return "unknown", (
            f"a verdict for no speculation would remove the drafter from this role alone, and be refused. {CAUSE}"
        )
    return "yes", "the DraftTable adds, removes or replaces no model drafter, so the other role still agrees"


def _may_have_model(launch: Launch) -> bool:
    return launch.hides_drafter or (launch.has_drafter and launch.method not in MODEL_FREE)


def _change(ours: dict[str, object], launch: Launch) -> str | None:
    ours = {key.replace("-", "_"): value for key, value in ours.items()}
    own = {key: launch.speculative(key) for key in HASHED_KEYS}
    if own["model"] and not own["method"] and ours.get("model") == own["model"]:
        ours.pop("method", None)  # vLLM infers it from the same weights.
    if all(str(ours[key]).lower() == str(own[key]).lower() for key in HASHED_KEYS if key in ours):
        return None
    had_model = _may_have_model(launch)
    if (ours.get("method") or ours.get("model") or launch.method) in MODEL_FREE:
        return "removes a model drafter" if had_model else None
    return "replaces a model drafter" if had_model else "adds a model drafter"
