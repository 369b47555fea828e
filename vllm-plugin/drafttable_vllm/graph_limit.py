"""By default vLLM captures graphs up to 512 tokens a step, and a step past that can take four times as long.

The profile, the table and the fixed length it is compared with all get the same higher limit.
"""

from __future__ import annotations

from typing import Any

BY_REQUESTS = "max_decode_cudagraph_capture_requests"
BY_TOKENS = "max_cudagraph_capture_size"
"""The only limit in older versions. It raises prefill graphs too, so it is kept modest."""
MIXED_BY_TOKENS = "max_prefill_cudagraph_capture_tokens"
DEFAULT_TOKENS = 512
BLACKWELL_DEFAULT_TOKENS = 1024
BLACKWELL_MIXED_TOKENS = 8192
MOST_TOKENS = 2048

SIZE_OPTIONS = (
    BY_REQUESTS,
    BY_TOKENS,
    "cudagraph_capture_sizes",
    "decode_cudagraph_capture_request_sizes",
    "max_decode_cudagraph_capture_tokens",
)
MIXED_SIZE_OPTIONS = (MIXED_BY_TOKENS, "prefill_cudagraph_capture_token_sizes")


def graph_limit(config: Any, batch_size: int | None, mixed_tokens: int | None = None) -> dict[str, int]:
    """The keys to set in the compilation config. None if the server sets sizes itself: mixing can raise."""
    compilation = config.compilation_config
    if not (batch_size or mixed_tokens) or config.model_config.enforce_eager:
        return {}
    if _sets_any(config, SIZE_OPTIONS):
        return {}
    if _sets_any(config, MIXED_SIZE_OPTIONS):
        mixed_tokens = None
    batch_size, speculative = batch_size or 0, config.speculative_config
    most_requests, blackwell = config.scheduler_config.max_num_seqs, _is_blackwell()
    default = BLACKWELL_DEFAULT_TOKENS if blackwell else DEFAULT_TOKENS
    tokens = min(batch_size, most_requests) * (speculative.num_speculative_tokens + 1 if speculative else 1)
    if not hasattr(compilation, BY_REQUESTS):
        tokens = max(min(tokens, MOST_TOKENS), mixed_tokens or 0)
        return {BY_TOKENS: tokens} if tokens > default else {}
    least_mixed = BLACKWELL_MIXED_TOKENS if blackwell else DEFAULT_TOKENS
    limits = {MIXED_BY_TOKENS: mixed_tokens} if mixed_tokens and mixed_tokens > least_mixed else {}
    # Never below the default: every request on Blackwell, and elsewhere one for each token at length 0.
    if tokens > default and not blackwell:
        limits[BY_REQUESTS] = min(max(batch_size, DEFAULT_TOKENS), most_requests)
    return limits


def has_own_mixed_sizes(config: Any) -> bool:
    return _sets_any(config, SIZE_OPTIONS + MIXED_SIZE_OPTIONS)


def _sets_any(config: Any, options: tuple[str, ...]) -> bool:
    return any(getattr(config.compilation_config, option, None) is not None for option in options)


def _is_blackwell() -> bool:
    try:
        from vllm.platforms import current_platform

        return bool(current_platform.is_device_capability_family(100))
    except Exception:
        return False
