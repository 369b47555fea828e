#!/bin/bash
# Sets up what the demo needs, and runs it.
#   run.sh                        on a private cluster that it starts and stops
#   run.sh CONTEXT [REGISTRY]     on that kubectl context; any cluster but kind needs a registry to push to
#   run.sh --local                with no cluster
set -euo pipefail
. "$(dirname "$0")/../lib.sh"
cd "$ROOT"
CONTEXT=${1:-} REGISTRY=${2:-}
ALTERNATIVE="With no cluster and no root: make demo-local"

on_named_cluster() {
  local builder name prefix=${REGISTRY:-localhost} tag
  builder=$(command -v docker || command -v podman) || die "building the images needs docker or podman. $ALTERNATIVE"
  if ! command -v kubectl > /dev/null || ! command -v helm > /dev/null; then PATH=$PATH:$(hack/cluster/tools.sh); fi
  kubectl --context "$CONTEXT" version > /dev/null || die "cannot reach the cluster of context $CONTEXT. $ALTERNATIVE"
  [[ -n $REGISTRY || $CONTEXT = kind-* ]] ||
    die "$CONTEXT is not a kind cluster, so it has to pull the images: add REGISTRY=one/you/can/push/to"
  [ -n "$REGISTRY" ] || command -v kind > /dev/null || die "loading the images into $CONTEXT needs the program kind"
  hack/venv.sh

  tag=demo-$(date +%s) # A node would not fetch a tag that it already has.
  for name in drafttable cpu-vllm; do
    say "building $prefix/$name:$tag"
    logged "demo-$name" "could not build the image" \
      "$builder" build -t "$prefix/$name:$tag" "$([ $name = drafttable ] && echo . || echo hack/cpu-vllm)"
    if [ -n "$REGISTRY" ]; then
      logged demo-push "could not push to $REGISTRY" "$builder" push "$prefix/$name:$tag"
    else
      rm -f "$CACHE/demo-image.tar"
      logged demo-save "could not save the image" "$builder" save -o "$CACHE/demo-image.tar" "$prefix/$name:$tag"
      logged demo-load "kind could not load the image" \
        kind load image-archive --name "${CONTEXT#kind-}" "$CACHE/demo-image.tar"
      rm -f "$CACHE/demo-image.tar"
    fi
  done
  .venv/bin/python -m hack.demo.story --context "$CONTEXT" \
    --image "$prefix/drafttable:$tag" --server-image "$prefix/cpu-vllm:$tag"
  echo "It is all still running. To remove it:"
  echo "  helm --kube-context $CONTEXT -n drafttable-demo uninstall drafttable"
  echo "  kubectl --context $CONTEXT delete namespace drafttable-demo"
}

if [ "$CONTEXT" = --local ]; then
  hack/venv.sh
  hack/cpu-vllm/install.sh
  exec .venv/bin/python -m hack.demo.local
elif [ -n "$CONTEXT" ]; then
  on_named_cluster
else
  why=$(hack/cluster/check.sh) || die "cannot start a cluster here: $why.
  On a cluster of yours, such as kind: make demo CONTEXT=kind-kind
  $ALTERNATIVE"
  hack/venv.sh
  hack/cluster/with.sh .venv/bin/python -m hack.demo.story
fi
