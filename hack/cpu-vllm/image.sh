#!/bin/bash
# image.sh VERSION...: the Dockerfile's one step. Makes a venv /opt/vllm-VERSION for each, and the models in /opt/tiny.
set -euo pipefail
here=$(dirname "$0")
python3 -m venv /tmp/uv
/tmp/uv/bin/pip install --no-cache-dir 'uv>=0.9'
export PATH=/tmp/uv/bin:$PATH UV_LINK_MODE=copy
if [ -n "${PIP_INDEX_URL:-}" ]; then export UV_DEFAULT_INDEX=$PIP_INDEX_URL; fi

for version in "$@"; do
  venv=/opt/vllm-$version
  python3 -m venv --without-pip "$venv"
  # A later version starts as hard links to the first, so only the packages that differ take time and space.
  [ "$version" = "$1" ] || cp -al "/opt/vllm-$1/lib/." "$venv/lib"
  bash "$here/packages.sh" "$venv" "$version"
  bash "$here/slim.sh" "$venv"
  cp -r "$here/shim/." "$venv"/lib/python3.*/site-packages
  # Without bytecode a pod takes twice as long to start.
  "$venv/bin/python" -m compileall -qq -j0 \
    -x '/tests?/|/transformers/models/(?!auto|llama).*/modeling_' \
    "$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" "$venv/lib" ||
    true # Some packages ship files that are not valid Python.
  echo "vLLM $version is installed after $SECONDS s"
done

"/opt/vllm-$1/bin/python" "$here/tiny/build.py" /opt/tiny
chmod -R a+rX /opt/tiny /opt/vllm-*/lib/python3.*/site-packages/{cpushim,pretend_device}*
rm -rf /tmp/*
