#!/bin/bash
# save-image.sh NAME: writes localhost/NAME:dev to the archive folder. Runs in the builder.
set -euo pipefail
archive=/cluster/images/$1.tar
rm -f "$archive.new"
buildah push -q "localhost/$1:dev" "docker-archive:$archive.new:localhost/$1:dev"
mv "$archive.new" "$archive"
