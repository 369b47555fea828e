#!/bin/bash
# debian.sh base|node: builds one of the two Debian trees. prepare.sh runs this in new mount and PID
# namespaces, so an interrupted run leaves no mount behind.
set -euo pipefail
. "$(dirname "$0")/env.sh"
[ $$ = 1 ] || die "use prepare.sh"
umask 022
export LC_ALL=C DEBIAN_FRONTEND=noninteractive LIBMOUNT_UTAB=$WORK/utab
unset TMPDIR

# Bookworm's Python is 3.11, the oldest that the project supports.
SUITE=bookworm

slim() { rm -rf "$1"/{var/cache/apt/{*.bin,archives/*.deb},var/lib/apt/lists/*,usr/share/{doc,man,locale,info}}; }

base() {
  local dir=$WORK/bootstrap debootstrap=(debootstrap) mirror='' deb
  rm -rf --one-file-system "$BASE" "$dir"
  if command -v apt-get > /dev/null; then
    # Private lists and an unpacked debootstrap: nothing is installed on the host.
    local apt=(apt-get -q -o Dir::State::lists="$dir/lists" -o Dir::Cache="$dir/cache" -o APT::Sandbox::User=root)
    mkdir -p "$dir"/{lists/partial,cache/archives/partial}
    "${apt[@]}" update || echo "Going on with the sources that answered."
    (cd "$dir" && "${apt[@]}" download debootstrap debian-archive-keyring)
    for deb in "$dir"/*.deb; do dpkg -x "$deb" "$dir"; done
    export DEBOOTSTRAP_DIR=$dir/usr/share/debootstrap
    debootstrap=("$dir/usr/sbin/debootstrap" --keyring="$dir/usr/share/keyrings/debian-archive-keyring.gpg")
    # Empty unless the host is Debian; debootstrap then takes its own default.
    # shellcheck disable=SC2016
    mirror=$("${apt[@]}" indextargets --format '$(REPO_URI)' 'Label: Debian' 'Component: main' | awk '/^http/ && !n++')
  fi
  "${debootstrap[@]}" --arch=amd64 --variant=minbase --include=ca-certificates,python3,python3-venv \
    $SUITE "$BASE" ${mirror:+"${mirror%/}"}
  slim "$BASE"
  rm -rf "$dir"
}

node() {
  rm -rf --one-file-system "$NODE"
  cp -a "$BASE" "$NODE"
  cp -L --remove-destination /etc/resolv.conf /etc/hosts "$NODE/etc/"
  if [ -f /etc/ssl/certs/ca-certificates.crt ]; then cp -L /etc/ssl/certs/ca-certificates.crt "$NODE/etc/ssl/certs/"; fi
  mount -t proc proc "$NODE/proc"
  printf '#!/bin/sh\nexit 101\n' > "$NODE/usr/sbin/policy-rc.d" # packages must start no service
  chmod +x "$NODE/usr/sbin/policy-rc.d"
  PATH=/usr/sbin:/usr/bin:/sbin:/bin chroot "$NODE" bash -euc "
    apt-get update
    apt-get install -y --no-install-recommends -o Dpkg::Options::=--force-unsafe-io \
      buildah catatonit containernetworking-plugins curl dnsmasq-base iproute2 nftables runc
    # Streaming lists need etcd 3.5, and Kubernetes 1.34 containerd 1.7. Trixie's run on bookworm's glibc.
    sed -i s/$SUITE/trixie/ /etc/apt/sources.list
    apt-get update
    cd /var/cache/apt/archives
    apt-get download etcd-server containerd
    for deb in etcd-server_*.deb containerd_*.deb; do
      dpkg --fsys-tarfile \$deb | tar -x -C / ./usr/bin
    done"
  slim "$NODE"
}

case $1 in
  base) base ;;
  node) node ;;
esac
