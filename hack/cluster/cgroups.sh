# shellcheck shell=bash
# Where the cluster's cgroups go, for cgroup v1 and v2. Source it after env.sh.

# Named after the cache, so that the clusters of two checkouts do not collide.
CGROUP_NAME=drafttable-$(echo "$CACHE" | sha256sum | cut -c1-10)
SYSTEMD_SCOPE=/sys/fs/cgroup/system.slice/$CGROUP_NAME.scope

is_cgroup_v2() { [ -f /sys/fs/cgroup/cgroup.controllers ]; }

# Prints "HIERARCHY DIR" for each cgroup to make; the hierarchy of v2 is ".". Fails if there is no place.
plan_cgroups() {
  if is_cgroup_v2; then plan_cgroup_v2; else plan_cgroups_v1; fi
}

# Below the caller's cgroups, so that the caller's limits still apply.
plan_cgroups_v1() {
  local hierarchy path parent
  [ -w /sys/fs/cgroup/memory ] || return 1
  while IFS=: read -r _ hierarchy path; do
    hierarchy=${hierarchy#name=}
    hierarchy=${hierarchy:-unified}
    parent=/sys/fs/cgroup/$hierarchy
    [ -d "$parent" ] || continue
    # In a container, the mount may start at the caller's cgroup.
    [ ! -d "$parent$path" ] || parent+=${path%/}
    echo "$hierarchy $parent/$CGROUP_NAME"
  done < /proc/self/cgroup
}

# A v2 cgroup that holds processes cannot hand controllers down, so the caller's own will not do. Take
# the nearest ancestor that already hands down what the kubelet needs, or else ask systemd for a scope.
plan_cgroup_v2() {
  local dir
  dir=/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)
  dir=${dir%/}
  while [[ $dir = /sys/fs/cgroup* ]]; do
    if [ -w "$dir" ] && has_controllers "$dir/cgroup.subtree_control"; then
      echo ". $dir/$CGROUP_NAME"
      return
    fi
    dir=${dir%/*}
  done
  [ -d /run/systemd/system ] && has_controllers /sys/fs/cgroup/cgroup.controllers && echo ". $SYSTEMD_SCOPE"
}

has_controllers() { [ "$(tr ' ' '\n' < "$1" | grep -cxE 'cpu|memory|pids')" = 3 ]; }

# exec_in_cgroups PLAN_FILE COMMAND...: makes the planned cgroups and becomes COMMAND inside them.
exec_in_cgroups() {
  local plan=$1 hierarchy dir file
  shift
  if [ "$(< "$plan")" = ". $SYSTEMD_SCOPE" ]; then
    exec systemd-run --quiet --scope --collect --slice=system.slice --unit="$CGROUP_NAME" \
      -p Delegate=yes -p TasksMax=infinity "$@"
  fi
  while read -r hierarchy dir; do
    mkdir -p "$dir"
    if [ "$hierarchy" = cpuset ]; then
      for file in cpuset.cpus cpuset.mems; do cat "$dir/../$file" > "$dir/$file"; done
    fi
    echo $BASHPID > "$dir/cgroup.procs"
  done < "$plan"
  exec "$@"
}
