#!/bin/bash
# Install what the test bed runs (as root, on Debian 12), and build its images. Each part is done only once.
set -euo pipefail; . "$(dirname "$0")/env.sh"

debian_packages() {
  local packages=(containerd runc buildah containernetworking-plugins iproute2 iptables mmdebstrap busybox-static jq openssl)
  packages+=(slurmctld slurmd slurm-client munge) # one run moves from Slurm to Kubernetes
  local installed; installed=$(dpkg-query -W -f '${db:Status-Status}\n' "${packages[@]}" | grep -cx installed || true)
  ((installed < ${#packages[@]})) || return 0
  apt-get update -q
  DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends -o DPkg::Lock::Timeout=300 "${packages[@]}"
}

# Kubernetes is pinned, as later kubelets may refuse Debian's containerd 1.6.
conda_packages() {
  [ ! -e "$W/conda/complete" ] || return 0
  command -v micromamba >/dev/null || die "The test bed needs micromamba on PATH."
  rm -rf "$W/conda"
  micromamba create -qy -p "$W/conda" -c conda-forge \
    kubernetes-server=1.34.3 kubernetes-node=1.34.3 kubernetes-client=1.34.3 etcd coredns seaweedfs
  touch "$W/conda/complete"
}

root_file_system() {
  [ ! -d "$W/rootfs" ] || return 0
  rm -rf --one-file-system "$W/rootfs.partial"
  # A mount namespace of its own, so that an interrupted run leaves nothing mounted.
  unshare --mount mmdebstrap --variant=apt --include=python3,python3-pip,ca-certificates \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    bookworm "$W/rootfs.partial" "deb http://deb.debian.org/debian bookworm main"
  mv "$W/rootfs.partial" "$W/rootfs"
}

# start PART: in the background. A failure shows the end of its log.
start() { (trap "tail -20 ${W@Q}/log/$1.log >&3" ERR; set -E; "$1") 3>&2 >"$W/log/$1.log" 2>&1 & }

start conda_packages; conda=$!
trap 'wait $conda' EXIT
start debian_packages; wait $!
start root_file_system; wait $!
[ "${1:-}" = programs ] || unshare --mount "$BED/images.sh"
wait $conda
