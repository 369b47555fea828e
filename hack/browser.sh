#!/bin/bash
# Makes sure that tests/browser finds a Chromium on PATH.
set -euo pipefail
. "$(dirname "$0")/lib.sh"

lock browser
for name in chromium chromium-browser google-chrome; do
  if command -v "$name" > /dev/null; then exit; fi
done

# Ubuntu's package is only a pointer to a snap, which a container cannot run.
if [ "$(id -u)" != 0 ] || ! grep -qsx 'ID=debian' /etc/os-release; then
  die "no chromium, chromium-browser or google-chrome on PATH; install one (on Debian: sudo apt-get install chromium)"
fi
say "installing chromium"
logged browser "apt-get could not update its lists; check the connection" apt-get update
logged browser "apt-get could not install chromium" env DEBIAN_FRONTEND=noninteractive \
  apt-get install --yes --no-install-recommends -o DPkg::Lock::Timeout=300 chromium fonts-dejavu-core
say "chromium is ready"
