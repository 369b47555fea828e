#!/bin/bash
# Sets up the file system in which buildah runs, and becomes the given command. Started by in_builder.
set -euo pipefail
. "$(dirname "$0")/env.sh"
. "$CLUSTER/node-root.sh"
[ $$ = 1 ] || die "use image.sh"
umask 022
mkdir -p "$WORK"/buildah/{storage,tmp} "$IMAGES" "$CACHE/uv-cache"

mount_node_root
mount -n --rbind /sys "$NEW_ROOT/sys"
share "$WORK/buildah/storage" /var/lib/containers
share "$WORK/buildah/tmp" /var/tmp
share "$ROOT" /src -o ro

# What a build needs in order to download as the host does. image.sh mounts /host into RUN steps.
cp -L --remove-destination /etc/resolv.conf /etc/hosts "$NEW_ROOT/etc/"
share "$CACHE/uv-cache" /host/uv-cache
if [ -d "${PIP_FIND_LINKS:-}" ]; then share "$PIP_FIND_LINKS" /host/wheels -o ro; fi
for bundle in "${SSL_CERT_FILE:-}" /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt \
  "$NODE/etc/ssl/certs/ca-certificates.crt"; do
  if [ -f "$bundle" ]; then cp -L "$bundle" "$NEW_ROOT/host/ca.crt" && break; fi
done

enter_node_root
unset "${!XDG_@}" "${!LD_@}" TMPDIR
export HOME=/root LC_ALL=C.UTF-8 STORAGE_DRIVER=overlay BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker
exec catatonit -- "$@"
