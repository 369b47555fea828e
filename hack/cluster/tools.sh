#!/bin/bash
# Installs kubectl and helm into the cache and prints their folder. Needs no root.
set -euo pipefail
. "$(dirname "$0")/env.sh"
require_linux_x86
conda_install "$CACHE/kube-tools" "kubernetes-client==$KUBERNETES" "kubernetes-helm=$HELM"
echo "$CACHE/kube-tools/bin"
