#!/bin/bash
# Stops the cluster and removes its state, except the logs. Does nothing if there is no cluster.
set -euo pipefail
. "$(dirname "$0")/env.sh"
require_host
[ -d "$STATE" ] || exit 0
require_root

# Ending a PID namespace's init ends every process in it. The mounts and networks go with them.
if pid=$(init_pid); then kill -KILL "$pid" 2> /dev/null || true; fi

if [ -f "$STATE/cgroups" ]; then
  while read -r _ dir; do
    for _ in $(seq 300); do
      [ -d "$dir" ] || break
      # A start that was cut short may have left processes but no init.pid. These cgroups hold nothing else.
      find "$dir" -name cgroup.procs -exec cat {} + 2> /dev/null | awk '$1 > 0' | xargs -r kill -KILL 2> /dev/null || true
      find "$dir" -depth -type d -exec rmdir {} + 2> /dev/null || sleep .1
    done
    [ ! -d "$dir" ] || die "cgroup $dir is still busy; run down.sh again"
  done < "$STATE/cgroups"
fi

find "$STATE" -mindepth 1 -maxdepth 1 ! -name log -exec rm -rf --one-file-system {} +
