#!/bin/bash
# The kubelet, shown 16 CPUs and 64 GiB so that pods of a realistic size fit on a small machine.
# It overwrites a patched node status, hence the fake files. Run in a mount namespace of its own.
set -euo pipefail; . "$(dirname "$0")/env.sh"

mount --make-rslave /sys; mount --make-rslave /proc # only its volume mounts are for others to see
mount -t tmpfs tmpfs /sys/devices/system
for n in {0..15}; do
  folder=/sys/devices/system/cpu/cpu$n/topology; mkdir -p "$folder" "$folder/../cache"
  echo "$n" >"$folder/core_id"; echo 0 >"$folder/physical_package_id"
done
echo 0-15 >/sys/devices/system/cpu/online
sed 's/^MemTotal:.*/MemTotal: 67108864 kB/' /proc/meminfo >"$S/meminfo"; mount --bind "$S/meminfo" /proc/meminfo

cat >"$S/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$S/containerd.sock
address: $NODE_IP
healthzPort: 0
tlsCertFile: $S/pki/server.crt
tlsPrivateKeyFile: $S/pki/server.key
authentication: {x509: {clientCAFile: $S/pki/ca.crt}}
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
protectKernelDefaults: true # check the fake sysctls, never write them
makeIPTablesUtilChains: false
hairpinMode: none
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: "0%", nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%"}
volumePluginDir: $S/flex
clusterDNS: [$NODE_IP]
clusterDomain: cluster.local
resolvConf: ""
YAML
exec kubelet --config "$S/kubelet.yaml" --kubeconfig "$S/node.conf" --root-dir "$S/kubelet" --cert-dir "$S/pki" \
  --hostname-override node1 --node-ip $NODE_IP
