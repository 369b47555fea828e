# shellcheck shell=bash disable=SC2034
# Where install.sh puts the tiny models and their prompts. Source it. hack/engine.py has the same for Python.
. "$(dirname "${BASH_SOURCE[0]}")/../lib.sh"
TINY=$CACHE/tiny
TINY_DRAFTER="{\"method\": \"eagle3\", \"model\": \"$TINY/drafter\", \"num_speculative_tokens\": 3}"
TINY_FAMILIAR=$TINY/familiar.jsonl
TINY_UNFAMILIAR=$TINY/unfamiliar.jsonl
