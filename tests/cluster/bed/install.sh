#!/bin/bash
# Install what the test bed runs (as root, on Debian 12). About three minutes the first time, and nothing after.
set -euo pipefail; . "$(dirname "$0")/env.sh"

packages=(containerd runc buildah containernetworking-plugins iproute2 iptables debootstrap busybox-static jq openssl)
installed=$(dpkg-query -W -f '${db:Status-Status}\n' "${packages[@]}" 2>/dev/null | grep -cx installed || true)
if ((installed < ${#packages[@]})); then
  apt-get update -q
  DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "${packages[@]}"
fi

# conda FOLDER PROGRAM PACKAGE...
conda() {
  local prefix=$W/$1 program=$2; shift 2
  [ ! -x "$prefix/bin/$program" ] || return 0
  command -v micromamba >/dev/null || die "The test bed needs micromamba on PATH, to install $program."
  rm -rf "$prefix"
  micromamba create -qy -p "$prefix" -c conda-forge "$@"
}
# Pinned, as later kubelets may refuse Debian's containerd 1.6.
conda k8s kubelet kubernetes-server=1.34.3 kubernetes-node=1.34.3 kubernetes-client=1.34.3 etcd
conda dns coredns coredns
conda s3 weed seaweedfs

if [ ! -d "$W/rootfs" ]; then
  rm -rf --one-file-system "$W/rootfs.partial"
  # A mount namespace of its own, so that an interrupted run leaves nothing mounted.
  unshare --mount debootstrap --variant=minbase --include=python3,python3-pip,ca-certificates \
    bookworm "$W/rootfs.partial" >"$W/log/debootstrap.log"
  mv "$W/rootfs.partial" "$W/rootfs"
fi
