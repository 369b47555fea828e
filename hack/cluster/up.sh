#!/bin/bash
# Starts a fresh cluster, replacing the one that uses this cache.
#   up.sh                 control plane and one node
#   up.sh control-plane   no node: pods stay Pending
set -euo pipefail
. "$(dirname "$0")/env.sh"
. "$CLUSTER/cgroups.sh"
MODE=${1:-node}
[[ $# -le 1 && ($MODE = node || $MODE = control-plane) ]] || die "usage: up.sh [control-plane]"
require_support
lock cluster-up

"$CLUSTER/down.sh"
"$CLUSTER/prepare.sh"
rm -rf --one-file-system "$STATE"
mkdir -m 700 "$STATE"
mkdir "$STATE"/{log,home}
trap '[ $? = 0 ] || "$CLUSTER/down.sh"' EXIT
trap 'exit 1' INT TERM HUP
plan_cgroups > "$STATE/cgroups"

: > "$STATE/log/up.log"
(
  # The cluster outlives this script, so it must not inherit a lock or a caller's pipe.
  for fd in /proc/"$BASHPID"/fd/*; do
    fd=${fd##*/}
    if ((fd > 2 && fd != 255)); then exec {fd}>&-; fi
  done
  exec_in_cgroups "$STATE/cgroups" setsid unshare --cgroup \
    env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin DRAFTTABLE_CACHE="$CACHE" "$CLUSTER/launch.sh" "$MODE"
) < /dev/null >> "$STATE/log/up.log" 2>&1 &
launcher=$!
disown

# Every step of node.sh has a time limit, and the launcher ends when one fails.
shown=0
until
  [ -e "$STATE/ready" ] && ready=1
  mapfile -t -s $shown lines < "$STATE/log/up.log"
  for line in "${lines[@]}"; do say "$line"; done
  shown=$((shown + ${#lines[@]}))
  [ -n "${ready:-}" ]
do
  [ -z "${ended:-}" ] || die "the cluster did not start; see the lines above and the logs in $STATE/log"
  kill -0 $launcher 2> /dev/null || ended=1
  sleep .2
done
