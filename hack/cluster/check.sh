#!/bin/bash
# Exits 0 if this machine can run the test cluster. Otherwise prints why not and exits 1. Changes nothing.
set -euo pipefail
no() { echo "$*"; exit 1; }

[ "$(uname -sm)" = "Linux x86_64" ] || no "the test cluster needs Linux on x86-64, and this is $(uname -sm)"
[ $EUID = 0 ] || no "the test cluster needs root; use sudo"
. "$(dirname "$0")/env.sh"
. "$CLUSTER/cgroups.sh"

need() { command -v "$1" > /dev/null || no "the test cluster needs the program $1; install the package $2"; }
for program in unshare nsenter setsid flock mount pivot_root; do need $program util-linux; done
need awk gawk
(find_python) &> /dev/null || no "the test cluster needs Python 3.11 to 3.14 on PATH"
if [ ! -f "$WORK/base.stamp" ]; then
  need wget wget
  command -v apt-get > /dev/null || need debootstrap debootstrap
fi

unshare --net --mount --pid --uts --ipc --cgroup --fork --mount-proc true 2> /dev/null ||
  no "root cannot create namespaces here; use a VM or a privileged container"
unshare --mount mount -n -t overlay overlay -o lowerdir=/usr:/etc /usr 2> /dev/null ||
  no "the kernel cannot mount an overlay file system; use one that has overlayfs"
plan_cgroups > /dev/null ||
  no "no writable cgroup hands down the cpu, memory and pids controllers; use a VM or a host with systemd"

[[ $CACHE != *[:,[:space:]]* ]] ||
  no "the cache path '$CACHE' has a colon, comma or space; set DRAFTTABLE_CACHE to a plain path"
dir=$WORK
until [ -e "$dir" ]; do dir=$(dirname "$dir"); done
[[ -d $dir && -w $dir ]] || no "cannot write to $dir; set DRAFTTABLE_CACHE to a writable folder"
type=$(stat -f -c %T "$dir")
case $type in
  overlayfs | nfs* | cifs | smb* | fuse* | v9fs | ecryptfs | msdos | exfat | proc | sysfs)
    no "containers cannot be stored on $type ($dir); set DRAFTTABLE_CACHE to a folder on ext4, XFS or Btrfs" ;;
esac
case ,$(findmnt -n -o OPTIONS -T "$dir" | tail -n 1), in
  *,noexec,* | *,nodev,*) no "$dir is mounted noexec or nodev; set DRAFTTABLE_CACHE to a folder elsewhere" ;;
esac
