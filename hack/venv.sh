#!/bin/bash
# Installs the project, editable, and its development tools into ./.venv. Keeps an existing venv.
set -euo pipefail
. "$(dirname "$0")/lib.sh"
cd "$ROOT"
VENV=$ROOT/.venv
STAMP=$VENV/.drafttable-stamp

lock venv
inputs=$(digest "editable:$ROOT" "$ROOT/pyproject.toml" "$ROOT/hack/venv.sh")
if [ -x "$VENV/bin/python" ] && fresh "$STAMP" "$inputs"; then exit; fi
rm -f "$STAMP"

use_uv
if [ ! -x "$VENV/bin/python" ]; then
  python=$(find_python)
  logged venv "could not create .venv; remove it and run again" uv venv --allow-existing --python "$python" "$VENV"
fi
say "installing the project into .venv"
logged venv "could not install the project; check pyproject.toml and the connection to PyPI" \
  uv pip install --compile-bytecode --python "$VENV/bin/python" -e '.[operator]' --group dev
echo "$inputs" > "$STAMP"
say ".venv is ready"
