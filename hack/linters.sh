#!/bin/bash
# Installs promtool, Prometheus and actionlint into the cache and prints their folder. Needs no root.
set -euo pipefail
. "$(dirname "$0")/cluster/env.sh"
require_linux_x86
PREFIX=$CACHE/linters

# conda-forge's Prometheus has no promtool, so both are unpacked from the distribution's packages.
unpack_prometheus() (
  set -e
  dir=$PREFIX/apt
  apt=(-q -o Dir::State::lists="$dir/lists" -o Dir::Cache="$dir/cache" -o APT::Sandbox::User=root)
  rm -rf "$dir"
  mkdir -p "$dir"/{lists/partial,cache/archives/partial}
  cd "$dir"
  apt-get "${apt[@]}" update || echo "Going on with the sources that answered."
  apt-get "${apt[@]}" download prometheus || exit
  apt-get "${apt[@]}" download promtool || echo "In Debian 12, promtool is part of prometheus."
  for deb in *.deb; do dpkg -x "$deb" .; done
  mv usr/bin/{prometheus,promtool} "$PREFIX/bin/" && rm -rf "$dir"
)

lock linters
# actionlint checks a workflow's scripts only if it finds shellcheck.
conda_install "$PREFIX" 'actionlint>=1.7' shellcheck
if [ ! -x "$PREFIX/bin/promtool" ]; then
  if command -v promtool > /dev/null && command -v prometheus > /dev/null; then
    ln -sf "$(command -v prometheus)" "$(command -v promtool)" "$PREFIX/bin/"
  else
    command -v apt-get > /dev/null || die "no apt-get to fetch them with; put prometheus and promtool on PATH"
    say "installing prometheus and promtool"
    logged promtool "could not download the package prometheus; check the connection" unpack_prometheus
  fi
fi
echo "$PREFIX/bin"
