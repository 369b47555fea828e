"""Whether a server that exchanges KV cache with others still can, with the DraftTable's drafter.

NIXL's handshake hashes a model drafter, so prefill and decode must run the same one. A DraftTable changes one role.
"""

from __future__ import annotations

import re

from drafttable_cli.kubectl.preflight.case import Answer, Case, why_no_job
from drafttable_cli.kubectl.preflight.launch import Launch
from drafttable_operator.workload import Workload
from drafttable_vllm.drafters import HASHED_KEYS, MODEL_FREE

CAUSE = "NIXL's handshake hashes a model drafter, so every request fails unless prefill and decode run the same one"
REMEDY = "Name the drafter in the --speculative-config of both roles and not in spec.speculative"


def same_drafter(case: Case, workload: Workload, launch: Launch) -> Answer | None:
    """None where KV transfer plays no part."""
    spec = case.resource.spec
    change = _change(spec.overrides, launch)
    if not launch.has_kv_transfer:
        if change and not launch.shows_all_flags:
            return "unknown", f"a script, a variable or a file may turn on KV transfer. If so: {CAUSE}. {REMEDY}"
        return None
    if change:
        if not re.search("nixl", launch.text, re.IGNORECASE):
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
