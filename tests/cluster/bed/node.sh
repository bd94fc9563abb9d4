#!/bin/bash
# node.sh up | import: containerd, the kubelet and DNS. Run inside the sandbox, after control-plane.sh.
set -euo pipefail; . "$(dirname "$0")/env.sh"

start_containerd() {
  mkdir -p "$S/cni"; mkdir -m 2777 "$S/artifacts"
  cat >"$S/cni/10-bridge.conflist" <<JSON
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isGateway": false, "ipMasq": false,
  "ipam": {"type": "host-local", "dataDir": "/run/ipam", "routes": [{"dst": "10.201.0.1/32", "gw": "$NODE_IP"}],
           "ranges": [[{"subnet": "10.200.0.0/24", "gateway": "$NODE_IP"}]]}}]}
JSON
  # The restricted policy forbids hostPath volumes, so torch and KFP's artifacts are mounted below the pod spec.
  c oci spec | jq --arg packages "$(site_packages)" --arg at $HOST_PACKAGES --arg artifacts "$S/artifacts" '
    del(.process.rlimits) | .mounts += [
      {type: "bind", source: $packages, destination: $at, options: ["rbind", "ro"]},
      {type: "bind", source: $artifacts, destination: "/minio", options: ["rbind", "rw"]}]' >"$S/runtime-spec.json"
  cat >"$S/containerd.toml" <<TOML
version = 2
root = "$S/containerd"
state = "/run/containerd"
disabled_plugins = [
  "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.zfs", "io.containerd.snapshotter.v1.devmapper",
]
[grpc]
address = "$S/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:test"
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "$S/runtime-spec.json"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "$S/cni"
TOML
  daemon containerd containerd --config "$S/containerd.toml"
  wait_for 20 test -S "$S/containerd.sock"
}

# With no forwarding, a registry's name fails at once, and so does the pull of a missing image.
start_dns() {
  cat >"$S/Corefile" <<CONF
.:53 {
  bind $NODE_IP
  kubernetes cluster.local in-addr.arpa ip6.arpa {
    kubeconfig "$S/admin.conf" bed
    ttl 1
  }
}
CONF
  daemon coredns coredns -conf "$S/Corefile"
}

import_image() {
  [ "$W/images/$1.tar" -nt "$S/$1.imported" ] || return 0
  c images import "$W/images/$1.tar" >/dev/null
  touch "$S/$1.imported"
}

schedulable() {
  k wait node/node1 --for condition=Ready --timeout 1s && [ -z "$(k get node node1 -o jsonpath='{.spec.taints}')" ]
}

case $1 in
up)
  # There is no kube-proxy: this one rule makes the address of the "kubernetes" service work.
  iptables -t nat -A PREROUTING -d 10.201.0.1 -p tcp --dport 443 -j DNAT --to $NODE_IP:6443
  start_containerd
  import_image busybox
  daemon kubelet unshare --mount --propagation unchanged "$BED/kubelet.sh"
  start_dns
  import_image trainlane
  wait_for 60 schedulable
  # Two pretend GPUs of each make, which the scheduler counts and no pod can use.
  k patch node node1 --subresource status --type merge >/dev/null \
    -p '{"status": {"capacity": {"nvidia.com/gpu": "2", "amd.com/gpu": "2"}}}' ;;
import) import_image trainlane ;;
esac
