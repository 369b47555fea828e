#!/bin/bash
# Builds localhost/pause:dev and localhost/base:dev (Debian with Python). Runs in the builder.
set -euo pipefail

# from_folder NAME DIR BUILDAH_CONFIG_ARG...: an image whose only layer is DIR.
from_folder() {
  local name=$1 dir=$2 container
  shift 2
  container=$(buildah from scratch)
  cp -a "$dir/." "$(buildah mount "$container")"
  buildah config "$@" "$container"
  buildah commit -q --rm "$container" "localhost/$name:dev"
  /hack/save-image.sh "$name"
}

mkdir /tmp/pause
cp -L /usr/bin/catatonit /tmp/pause/
from_folder pause /tmp/pause --entrypoint '["/catatonit", "-P"]'
from_folder base /cluster/base --env PATH=/usr/local/bin:/usr/sbin:/usr/bin
