# shellcheck shell=bash
# Moves a process into the node's file system. Source it after env.sh.

# mount_node_root: mounts the node's file system, writable in memory only, and sets NEW_ROOT to it.
# Running Debian's programs in Debian's own tree keeps them independent of the host's libraries.
# Call it in a new mount and PID namespace.
mount_node_root() {
  local dir=$WORK/mnt
  NEW_ROOT=$dir/root
  mkdir -p "$dir"
  mount -n -t tmpfs tmpfs "$dir"
  mkdir -m 755 "$dir"/{upper,work,root}
  mount -n -t overlay overlay -o "lowerdir=$NODE,upperdir=$dir/upper,workdir=$dir/work" "$NEW_ROOT"
  mount -n -t proc proc "$NEW_ROOT/proc"
  mount -n -t tmpfs -o mode=755 tmpfs "$NEW_ROOT/run"
  mount -n --rbind /dev "$NEW_ROOT/dev"
  share "$WORK" /cluster
  share "$CLUSTER" /hack -o ro
}

# share SOURCE TARGET [MOUNT_OPTION...]: shows a file or folder of the host in NEW_ROOT.
share() {
  local target=$NEW_ROOT$2
  if [ -d "$1" ]; then mkdir -p "$target"; else mkdir -p "${target%/*}" && touch "$target"; fi
  mount -n --bind "${@:3}" "$1" "$target"
}

# Makes NEW_ROOT the root. chroot would not do: `kubectl exec` would land in the host's file system.
enter_node_root() {
  cd "$NEW_ROOT" || exit
  pivot_root . mnt
  cd /
  PATH=/cluster/k8s/bin:/usr/sbin:/usr/bin
  hash -r
  umount -n -l /mnt
}
