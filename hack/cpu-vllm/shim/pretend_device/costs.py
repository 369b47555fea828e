"""What a step costs on the pretend device. It needs only the standard library, so that tests can import it.

As on a GPU, a small step takes as long as reading the weights, and a large one as long as its arithmetic.
"""

NAME = "pretend device"

WEIGHTS_MS = 64
"""About twice the host's own time for a step, so that the host is never what a step waits for."""
TOKEN_MS = 4
"""Arithmetic takes over beyond 16 tokens: 4 requests at length 3, or 8 at length 1."""
REQUEST_MS = 0.5
DRAFTER_PASS_MS = 2
GRAPH_MISS_MS = 64
"""Doubles a small step. Launching kernels one by one costs a GPU at least that."""


def drafter_passes(vllm_version, length, max_length):
    """vLLM 0.31 drafts `max_length` tokens whatever the table says. 0.35 still runs the drafter once at length 0."""
    return max_length if vllm_version.startswith("0.31.") else max(length, 1)


def step_ms(requests, tokens, passes, missed_graph=False):
    """Padding to a graph's size is free."""
    target = max(WEIGHTS_MS, TOKEN_MS * tokens) + REQUEST_MS * requests
    return target + DRAFTER_PASS_MS * passes + GRAPH_MISS_MS * missed_graph


def decode_ms(vllm_version, batch_size, length, max_length=3):
    """One cell of a profile: every request verifies `length` guesses, and the step has its graphs."""
    return step_ms(batch_size, batch_size * (length + 1), drafter_passes(vllm_version, length, max_length))
