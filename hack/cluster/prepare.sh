#!/bin/bash
# Downloads the cluster's programs and builds its base images. Installs nothing on the host.
set -euo pipefail
. "$(dirname "$0")/env.sh"
require_support
lock cluster-prepare
mkdir -p "$WORK"

"$CLUSTER/tools.sh" > /dev/null
conda_install "$WORK/k8s" kubernetes-{server,node,client}=="$KUBERNETES"

inputs=$(digest "$CLUSTER/debian.sh")
for tree in base node; do
  [ -d "$WORK/$tree" ] && fresh "$WORK/$tree.stamp" "$inputs" && continue
  ! init_pid > /dev/null || die "the running cluster's programs are out of date; run hack/cluster/down.sh first"
  say "building the $tree file system from Debian"
  rm -f "$WORK/$tree.stamp"
  logged "debian-$tree" "could not build the $tree file system; check the free disk space and the connection to Debian's mirror" \
    unshare --mount --pid --fork --kill-child --mount-proc "$CLUSTER/debian.sh" $tree
  echo "$inputs" > "$WORK/$tree.stamp"
done

inputs=$(digest "$CLUSTER/debian.sh" "$CLUSTER/base-images.sh")
if ! { [ -f "$IMAGES/base.tar" ] && fresh "$WORK/base-images.stamp" "$inputs"; }; then
  say "building the base images"
  rm -f "$WORK/base-images.stamp"
  logged base-images "could not build the base images; check the free disk space" \
    in_builder /hack/base-images.sh
  echo "$inputs" > "$WORK/base-images.stamp"
  say "the cluster is prepared"
fi
