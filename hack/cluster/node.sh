#!/bin/bash
# Every flag and config file of the cluster. launch.sh runs this on the node; do not run it directly.
set -euo pipefail
die() { echo "$*" >&2; exit 1; }
[[ $PPID = 1 && $0 = /hack/node.sh ]] || die "use up.sh"

NODE_IP=10.244.0.1
POD_CIDR=10.244.0.0/24
STAND_IN_CIDR=10.200.0.0/16 # Pods reach the node for these: the scale benchmark answers on them.
SERVICE_CIDR=10.96.0.0/24
API_SERVICE_IP=10.96.0.1
STATE=/cluster/state
PKI=$STATE/pki
export HOME=/root KUBECONFIG=$STATE/admin.kubeconfig
cd $STATE

# start NAME COMMAND...: runs it in the background, logging to log/NAME.log.
start() { "${@:2}" > "log/$1.log" 2>&1 & }

# restarting NAME COMMAND...: runs it again whenever it ends, so that a test can kill the process in NAME.pid.
restarting() {
  while true; do
    "${@:2}" &
    echo $! > "$1.pid"
    wait $! || sleep 1
  done
}

# await NAME COMMAND...: retries it for up to three minutes.
await() {
  local deadline=$((SECONDS + 180))
  until "${@:2}" > /dev/null 2>&1; do
    if [ $SECONDS -ge $deadline ]; then
      tail -n 5 "log/$1.log"
      die "timed out waiting for $1"
    fi
    sleep .3
  done
  echo "$1 is ready"
}

# The kubelet sets six host-wide sysctls unless they already have the values it wants.
# Make the real ones read-only and show it plain files with those values.
protect_sysctls() {
  local dir setting name
  for dir in vm kernel fs; do mount --bind -o ro /proc/sys/$dir /proc/sys/$dir; done
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    name=${setting%=*}
    echo "${setting#*=}" > "/run/sysctl.${name##*/}"
    mount --bind -o ro "/run/sysctl.${name##*/}" "/proc/sys/$name"
  done
}

# One bridge, with no link and no route to the outside.
private_network() {
  hostname node1
  echo "127.0.0.1 localhost node1" > /etc/hosts
  printf 'nameserver %s\nsearch cluster.local\noptions ndots:5\n' $NODE_IP | tee resolv.conf > /etc/resolv.conf
  ip link set lo up
  ip link add cni0 address 02:00:00:00:00:01 type bridge
  ip addr add $NODE_IP/24 dev cni0
  ip link set cni0 up
  ip route add $SERVICE_CIDR dev cni0      # ClusterIPs need a route before they are translated
  echo 1 > /proc/sys/net/ipv4/ip_forward   # applies to this network namespace only
}

new_key() { openssl ecparam -name prime256v1 -genkey -noout -out "$PKI/$1.key"; }

# new_cert NAME SUBJECT [ALT_NAMES]
new_cert() {
  new_key "$1"
  openssl req -x509 -key "$PKI/$1.key" -subj "$2" -days 30 -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" \
    -addext basicConstraints=CA:FALSE -addext "subjectAltName=${3:-DNS:$1}" -out "$PKI/$1.crt"
}

# new_user NAME SUBJECT [ALT_NAMES]: a certificate and NAME.kubeconfig, whose relative paths also hold under x.
new_user() {
  new_cert "$@"
  cat > "$1.kubeconfig" <<END
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: $1}}]
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: pki/ca.crt}}]
users: [{name: $1, user: {client-certificate: pki/$1.crt, client-key: pki/$1.key}}]
END
}

certificates() {
  mkdir pki
  new_key ca
  new_key service-accounts
  openssl req -x509 -key "$PKI/ca.key" -subj /CN=test-ca -days 30 -addext keyUsage=critical,keyCertSign -out "$PKI/ca.crt"
  new_cert api /CN=api \
    IP:127.0.0.1,IP:$NODE_IP,IP:$API_SERVICE_IP,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local
  new_user admin /O=system:masters/CN=admin
  new_user controller-manager /CN=system:kube-controller-manager
  new_user scheduler /CN=system:kube-scheduler
  new_user proxy /CN=system:kube-proxy
  new_user node /O=system:nodes/CN=system:node:node1 IP:$NODE_IP
}

control_plane() {
  start etcd etcd --data-dir /run/etcd --listen-peer-urls http://127.0.0.1:2380 \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    --experimental-watch-progress-notify-interval=5s
  start apiserver restarting apiserver kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$NODE_IP \
    --service-cluster-ip-range=$SERVICE_CIDR --authorization-mode=Node,RBAC \
    --enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement \
    --client-ca-file="$PKI/ca.crt" --tls-cert-file="$PKI/api.crt" --tls-private-key-file="$PKI/api.key" \
    --service-account-issuer=https://kubernetes.default.svc \
    --service-account-key-file="$PKI/service-accounts.key" \
    --service-account-signing-key-file="$PKI/service-accounts.key" \
    --kubelet-client-certificate="$PKI/admin.crt" --kubelet-client-key="$PKI/admin.key" \
    --kubelet-certificate-authority="$PKI/ca.crt" --kubelet-preferred-address-types=InternalIP
  await apiserver curl -fs --cacert "$PKI/ca.crt" https://127.0.0.1:6443/readyz
  start controller-manager kube-controller-manager --kubeconfig=controller-manager.kubeconfig \
    --leader-elect=false --secure-port=0 --flex-volume-plugin-dir="$STATE/volume-plugins" \
    --use-service-account-credentials --service-account-private-key-file="$PKI/service-accounts.key" \
    --root-ca-file="$PKI/ca.crt"
  start scheduler kube-scheduler --kubeconfig=scheduler.kubeconfig --leader-elect=false --secure-port=0
}

container_runtime() {
  mkdir cni
  cat > cni/10-pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "$POD_CIDR", "routes": [{"dst": "$SERVICE_CIDR"}, {"dst": "$STAND_IN_CIDR"}]}}]}
END
  cat > containerd.toml <<END
version = 2
[plugins."io.containerd.internal.v1.opt"]
  path = "$STATE/opt"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:dev"
  restrict_oom_score_adj = true   # lowering an OOM score would need CAP_SYS_RESOURCE
  disable_apparmor = true
  tolerate_missing_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/usr/lib/cni"
  conf_dir = "$STATE/cni"
END
  start containerd containerd --config containerd.toml
  await containerd test -S /run/containerd/containerd.sock
}

import_images() {
  local archive
  # The stamps tell image.sh which builds the node already has.
  mkdir imported
  find /cluster/images -name '*.stamp' -exec cp -t imported {} +
  for archive in /cluster/images/*.tar; do ctr -n k8s.io images import "$archive"; done
}

# Rewrites dnsmasq's hosts file on every change to a Service. The API server ends a watch now and then.
follow_services() {
  local record='{.spec.clusterIP} {.metadata.name}.{.metadata.namespace}.svc.cluster.local{"\n"}'
  while sleep 1; do
    kubectl get services -A --watch -o name | while read -r _; do
      kubectl get services -A -o jsonpath="{range .items[*]}$record{end}" | grep '^[0-9]' > /run/services &&
        mv /run/services /run/dns/services
    done || true
  done
}

# Stands in for CoreDNS. It knows NAME.NAMESPACE.svc.cluster.local for every Service with a ClusterIP.
dns() {
  mkdir /run/dns
  start dns-records follow_services
  start dns dnsmasq -d -C /dev/null --no-resolv --no-hosts --hostsdir=/run/dns --local=/#/ \
    --listen-address=$NODE_IP --bind-interfaces
}

node() {
  cat > kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
oomScoreAdj: 0
failSwapOn: false
makeIPTablesUtilChains: false
authentication: {x509: {clientCAFile: $PKI/ca.crt}}
tlsCertFile: $PKI/node.crt
tlsPrivateKeyFile: $PKI/node.key
clusterDNS: [$NODE_IP]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: $STATE/volume-plugins
evictionHard: {memory.available: 100Mi}   # no disk thresholds: the disk is the host's
imageGCHighThresholdPercent: 100          # a collected image could not be pulled again
nodeStatusUpdateFrequency: 2s
END
  start kubelet kubelet --config=kubelet.yaml --kubeconfig=node.kubeconfig --node-ip=$NODE_IP
  # Without br_netfilter, a reply from pod to pod would cross the bridge with its Service address not restored.
  local masquerade=true
  [ "$(cat /proc/sys/net/bridge/bridge-nf-call-iptables 2> /dev/null)" != 1 ] || masquerade=false
  # The zeros leave the host's conntrack settings alone.
  start kube-proxy kube-proxy --kubeconfig=proxy.kubeconfig --proxy-mode=nftables \
    --cluster-cidr=$POD_CIDR --masquerade-all=$masquerade --oom-score-adj=0 \
    --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0
  await kubelet kubectl wait --timeout=5s --for=condition=Ready node/node1
  await kube-proxy curl -fs --max-time 1 --cacert "$PKI/ca.crt" https://$API_SERVICE_IP/readyz
}

private_network
protect_sysctls
mount --make-rshared / # for the kubelet; unshare has already cut propagation to the host
certificates
if [ "$1" = node ]; then
  container_runtime
  start import import_images
  importer=$!
fi
control_plane
dns
if [ "$1" = node ]; then
  node
  wait "$importer" || die "could not import an image: $(tail -n 1 log/import.log)"
  echo "the images are imported"
fi
await controller-manager kubectl get serviceaccount/default configmap/kube-root-ca.crt
touch ready
exec sleep infinity
