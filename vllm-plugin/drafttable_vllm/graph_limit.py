"""By default vLLM captures graphs up to 512 tokens a step, and a step past that can take four times as long.

The profile, the table and the fixed length it is compared with all get the same higher limit.
"""

from __future__ import annotations

from typing import Any

BY_REQUESTS = "max_decode_cudagraph_capture_requests"
BY_TOKENS = "max_cudagraph_capture_size"
"""The only limit in older versions. It raises prefill graphs too, so it is kept modest."""
MIXED_BY_TOKENS = "max_prefill_cudagraph_capture_tokens"
LARGEST_DEFAULT_TOKENS = 512
MOST_TOKENS = 2048

SIZE_OPTIONS = (
    BY_REQUESTS,
    BY_TOKENS,
    "cudagraph_capture_sizes",
    "decode_cudagraph_capture_request_sizes",
    "max_decode_cudagraph_capture_tokens",
)


def graph_limit(config: Any, batch_size: int | None, mixed_tokens: int | None = None) -> dict[str, int]:
    """The keys to set in the compilation config. None if the server sets sizes itself: mixing can raise."""
    compilation = config.compilation_config
    if not batch_size or config.model_config.enforce_eager:
        return {}
    if any(getattr(compilation, option, None) is not None for option in SIZE_OPTIONS):
        return {}
    requests = min(batch_size, config.scheduler_config.max_num_seqs)
    if hasattr(compilation, BY_REQUESTS):
        return {BY_REQUESTS: requests} | ({MIXED_BY_TOKENS: mixed_tokens} if mixed_tokens else {})
    tokens = min(requests * (config.speculative_config.num_speculative_tokens + 1), MOST_TOKENS)
    tokens = max(tokens, mixed_tokens or 0)
    return {BY_TOKENS: tokens} if tokens > LARGEST_DEFAULT_TOKENS else {}
