"""What a scheduler hands to the plugin in one step."""

from types import SimpleNamespace


def step(accepted, drafted, length=None, prompts=()):
    """One request for each of `accepted`, each with `drafted` guesses, and a new one for each of `prompts`."""
    drafts = drafted if isinstance(drafted, list) else [drafted] * len(accepted)
    tokens = {f"old-{i}": 1 + size for i, size in enumerate(drafts)} | {f"new-{i}": n for i, n in enumerate(prompts)}
    scheduled = SimpleNamespace(
        num_scheduled_tokens=tokens,
        total_num_scheduled_tokens=sum(tokens.values()),
        scheduled_spec_decode_tokens={f"old-{i}": [-1] * size for i, size in enumerate(drafts) if size},
        scheduled_new_reqs=[SimpleNamespace(req_id=f"new-{i}") for i in range(len(prompts))],
        num_spec_tokens_to_schedule=max(drafts, default=0) if length is None else length,
        preempted_req_ids=set(),
    )
    sampled = [[7] * (1 + hits) for hits in accepted] + [[7] for _ in prompts]
    return scheduled, SimpleNamespace(sampled_token_ids=sampled)
