# shellcheck shell=bash disable=SC2034
# Sets VENV and exports what vLLM needs to run from it. VLLM_VERSION picks the venv. Source it.
. "$(dirname "${BASH_SOURCE[0]}")/../lib.sh"
version=${VLLM_VERSION:-0.35.0}
VENV=$CACHE/vllm-$version
[ -f "$VENV/shim.stamp" ] || die "vLLM $version is not installed; run hack/cpu-vllm/install.sh $version"
# vLLM warns about VLLM_* variables that it does not know.
unset VLLM_VERSION
# The venv starts without bytecode. If none may be written, every start of the server takes twice as long.
unset PYTHONDONTWRITEBYTECODE

set -a
# shellcheck source=vllm.env
. "$ROOT/hack/cpu-vllm/vllm.env"
PATH=$VENV/bin:$PATH
HF_HOME=$CACHE/models
HF_HUB_CACHE=$HF_HOME/hub
VLLM_CACHE_ROOT=$VENV/cache/vllm
VLLM_CONFIG_ROOT=$VENV/cache/config
TORCHINDUCTOR_CACHE_DIR=$VENV/cache/inductor
TRITON_HOME=$VENV/cache
set +a
