# shellcheck shell=bash disable=SC2034
# Paths and helpers shared by the cluster scripts. Source it.
. "$(dirname "${BASH_SOURCE[0]}")/../lib.sh"
CLUSTER=$ROOT/hack/cluster
PATH=$PATH:/usr/sbin:/sbin

WORK=$CACHE/cluster    # /cluster on the node
BASE=$WORK/base        # Debian with Python: the contents of the base image
NODE=$WORK/node        # the same plus etcd, containerd, runc and buildah: the node's root
IMAGES=$WORK/images    # up.sh imports every archive in here
STATE=$WORK/state      # wiped by up.sh; down.sh keeps only log/

KUBERNETES=1.34.3
HELM=4.2

# Under x, process ids differ and there is no network, so the scripts that manage the cluster cannot work.
require_host() { [ -z "${DRAFTTABLE_IN_CLUSTER:-}" ] || die "run this outside hack/cluster/x"; }
require_root() { [ $EUID = 0 ] || die "the test cluster needs root; run this with sudo"; }

require_support() {
  local reason
  require_host
  reason=$("$CLUSTER/check.sh") || die "$reason"
}

start_time() { sed 's/.*) //' "/proc/$1/stat" 2> /dev/null | awk '$1 != "Z" {print $20}'; }

# Prints the pid of the cluster's init. Fails if it is gone or the pid has been reused.
init_pid() {
  local pid started
  [ -f "$STATE/init.pid" ] && read -r pid started < "$STATE/init.pid" || return 1
  [ -n "$started" ] && [ "$(start_time "$pid")" = "$started" ] && echo "$pid"
}

# on_node COMMAND...: runs it in the running node's file system.
on_node() {
  nsenter --target "$(init_pid)" --net --mount --pid env -i PATH=/usr/sbin:/usr/bin "$@"
}

# conda_install PREFIX SPEC...: makes PREFIX hold these conda-forge packages.
conda_install() (
  prefix=$1
  shift
  lock conda
  inputs=$(digest "$CLUSTER/conda_install.py" "$@")
  fresh "$prefix/stamp" "$inputs" && exit
  say "installing $*"
  use_uv
  python=$(find_python)
  rm -f "$prefix/stamp"
  # shellcheck disable=SC2329
  attempt() {
    rm -rf "$prefix"
    uv run --no-config --python "$python" --script "$CLUSTER/conda_install.py" "$CACHE/conda" "$prefix" "$@"
  }
  # One of rattler's threads now and then crashes Python as it exits.
  # shellcheck disable=SC2329
  thrice() { attempt "$@" || attempt "$@" || attempt "$@"; }
  logged conda "could not install $*; check the connections to PyPI and conda-forge" thrice "$@"
  echo "$inputs" > "$prefix/stamp"
)

# in_builder COMMAND...: runs it in a throw-away copy of the node's file system, on the host's network.
in_builder() {
  unshare --mount --pid --fork --kill-child "$CLUSTER/builder.sh" "$@"
}
