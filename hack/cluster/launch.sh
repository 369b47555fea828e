#!/bin/bash
# Creates the cluster's namespaces and its init. up.sh runs this in the cluster's cgroups.
set -euo pipefail
. "$(dirname "$0")/env.sh"
. "$CLUSTER/node-root.sh"
umask 022

# Hands the controllers down for the kubelet, which cgroup v2 allows only from a cgroup without processes.
delegate_cgroup_v2() {
  local hierarchy dir controllers controller
  read -r hierarchy dir < "$STATE/cgroups"
  [ "$hierarchy" = . ] || return 0
  mkdir -p "$dir/init"
  echo $$ > "$dir/init/cgroup.procs"
  read -ra controllers < "$dir/cgroup.controllers"
  for controller in "${controllers[@]}"; do echo "+$controller" > "$dir/cgroup.subtree_control"; done
}

# The host's /proc is still mounted, so this reads the pid that the host knows.
record_pid() {
  local pid
  read -r pid _ < /proc/self/stat
  echo "$pid $(start_time "$pid")" > "$STATE/init.pid"
}

# The node's /sys/fs/cgroup shows only the cluster's own cgroups.
mount_cgroups() {
  local hierarchy dir controller
  mount -n -t sysfs -o ro sysfs "$NEW_ROOT/sys"
  grep -q '^\. ' "$STATE/cgroups" || mount -n -t tmpfs tmpfs "$NEW_ROOT/sys/fs/cgroup"
  while read -r hierarchy dir; do
    share "$dir" "/sys/fs/cgroup/$hierarchy"
    [[ $hierarchy = *,* ]] || continue
    for controller in ${hierarchy//,/ }; do ln -s "$hierarchy" "$NEW_ROOT/sys/fs/cgroup/$controller"; done
  done < "$STATE/cgroups"
}

if [ $$ != 1 ]; then
  [ "$(sed -n '/:\/$/!p' /proc/self/cgroup)" = "" ] && [ ! -e "$STATE/init.pid" ] && [ -f "$STATE/cgroups" ] ||
    die "use up.sh"
  delegate_cgroup_v2
  exec unshare --net --mount --pid --uts --ipc --fork --kill-child "$0" "$@"
fi

record_pid
mount_node_root
mount_cgroups
mkdir "$STATE"/{varlib,varlog}
share "$STATE/varlib" /var/lib
share "$STATE/varlog" /var/log
# For hostPath volumes.
share "$ROOT" /src -o ro
enter_node_root
exec catatonit -- /hack/node.sh "$1"
