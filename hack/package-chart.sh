#!/bin/bash
# package-chart.sh TAG IMAGE FOLDER: packs the chart so that it installs IMAGE by default, and prints the archive's path.
set -euo pipefail
. "$(dirname "$0")/lib.sh"
[ $# = 3 ] || die "usage: package-chart.sh TAG IMAGE FOLDER"
VERSION=${1#v} IMAGE=$2 OUT=$3
CHART=$ROOT/charts/drafttable

[[ $IMAGE =~ ^[a-z0-9][-a-z0-9._:/]*$ ]] || die "$IMAGE is not an image's name; it must be in lower case"
says() { grep -qxF "$2" "$1" || die "the tag is $VERSION, but ${1#"$ROOT/"} has no line '$2'"; }
says "$CHART/Chart.yaml" "version: $VERSION"
says "$CHART/Chart.yaml" "appVersion: $VERSION"
says "$ROOT/core/drafttable/__init__.py" "__version__ = \"$VERSION\""

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r "$CHART/." "$ROOT/LICENSE" "$copy"
sed -i "s|^  repository: .*|  repository: $IMAGE|" "$copy/values.yaml"
helm package "$copy" --destination "$OUT" >&2
echo "$OUT/drafttable-$VERSION.tgz"
