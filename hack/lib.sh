# shellcheck shell=bash
# Paths and helpers shared by the set-up scripts. Source it.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
CACHE=$(realpath -m "${DRAFTTABLE_CACHE:-$ROOT/.cache}")
export DRAFTTABLE_CACHE=$CACHE

# Progress goes to stderr, which leaves stdout to a script's result.
say() { echo "[${SECONDS}s] $*" >&2; }
die() { echo "${0##*/}: $*" >&2; exit 1; }

require_linux_x86() {
  [ "$(uname -sm)" = "Linux x86_64" ] || die "this is $(uname -sm); use a Linux x86-64 machine or VM"
}

# lock NAME: waits for other runs of the same step. Held until the calling shell or subshell ends.
lock() {
  local fd
  { mkdir -p "$CACHE/locks" && touch "$CACHE/locks/$1"; } 2> /dev/null ||
    die "cannot write to $CACHE; set DRAFTTABLE_CACHE to a folder you own"
  exec {fd}> "$CACHE/locks/$1"
  flock -n "$fd" || { say "waiting for another run ($1)"; flock "$fd"; }
}

# digest INPUT...: a hash of the words themselves and of the files below those that are absolute paths.
# It ignores where the checkout is, so that two checkouts can share a cache.
digest() {
  local input listing
  listing=$(for input in "$@"; do
    echo "$input"
    if [[ $input = /* && -e $input ]]; then
      find "$input" -name __pycache__ -prune -o -type f -print0 | LC_ALL=C sort -z | xargs -0r sha256sum
    fi
  done)
  echo "${listing//"$ROOT/"/}" | sha256sum | cut -c1-32
}

# fresh STAMP DIGEST: whether a step finished with these inputs. Steps remove their stamp first and
# write it last, so an interrupted one runs again.
fresh() { [ -f "$1" ] && [ "$(< "$1")" = "$2" ]; }

# logged NAME FAILURE COMMAND...: runs it quietly. If it fails, shows the end of its log and FAILURE.
logged() {
  local log=$CACHE/logs/$1.log failure=$2
  shift 2
  mkdir -p "$CACHE/logs"
  "$@" > "$log" 2>&1 < /dev/null && return
  tail -n 15 "$log" | sed 's/^/  | /' >&2
  die "$failure (full log: $log)"
}

# Prints the path of an interpreter that both the project and vLLM support.
find_python() {
  local name
  for name in python3 python3.{13,12,11,14}; do
    "$name" -c 'import sys; assert (3, 11) <= sys.version_info < (3, 15); print(sys._base_executable)' \
      2> /dev/null && return
  done
  die "no Python 3.11 to 3.14 on PATH; install one"
}

# Puts uv on PATH, installing it into the cache if need be.
use_uv() {
  local home=$CACHE/uv python
  (
    lock uv
    [ -f "$home/stamp" ] && [ -x "$home/bin/uv" ] && exit
    say "installing uv"
    python=$(find_python) || exit
    rm -rf "$home"
    logged uv "$python cannot make a venv; on Debian and Ubuntu, install python3-venv" "$python" -m venv "$home"
    logged uv "pip could not install uv; check the connection to PyPI" "$home/bin/pip" install 'uv>=0.9'
    touch "$home/stamp"
  ) || exit
  mkdir -p "$CACHE/bin"
  [ -L "$CACHE/bin/uv" ] || ln -sf ../uv/bin/uv "$CACHE/bin/uv"
  export PATH=$CACHE/bin:$PATH UV_CACHE_DIR=$CACHE/uv-cache UV_PYTHON_DOWNLOADS=never
  # uv ignores pip's settings, and a machine behind a mirror often has only those.
  if [ -n "${PIP_INDEX_URL:-}" ]; then export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$PIP_INDEX_URL}; fi
}
