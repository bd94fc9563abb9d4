#!/bin/bash
# Train across hosts that are network namespaces, and show the report to Chromium. Nothing has a route out.
#
#   run.sh [PYTEST_ARGS]   install what is missing, and test
#   run.sh install         only fetch the programs, which needs no VENV yet
#   run.sh screenshot      write docs/report.png from two short runs with a gate
#
# Needs root and Debian. VENV names the virtual environment with the dev extra (default: .venv).
set -euo pipefail
cd "$(dirname "$0")/../.."
die() { echo "$*" >&2; exit 2; }
python=$(realpath -ms "${VENV:-.venv}")/bin/python

if [ "${1:-}" != --inside ]; then
  [ "$(id -u)" = 0 ] || die "The fabric tests need root, to make network namespaces."
  packages=(iproute2 chromium-headless-shell fonts-inter)
  if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${packages[@]}" >/dev/null
  fi
  [ "${1:-}" != install ] || exit 0
  [ -x "$python" ] || die "$python is missing. Set VENV to an environment with the dev extra."
  # The hosts, their mounts and their processes all end with these namespaces.
  exec unshare --net --mount --pid --fork --kill-child --mount-proc --propagation private tests/fabric/run.sh --inside "$@"
fi
shift

mount -t tmpfs tmpfs /run
echo "127.0.0.1 localhost $(hostname)" >/run/hosts
ip link set lo up
for bridge in eth0 net1; do ip link add "$bridge" up type bridge; done
for n in 1 2 3; do
  ip netns add n$n
  ip -n n$n link set lo up
  for network in eth0=10.200.0 net1=10.202.0; do
    name=${network%=*}
    ip link add "$name-n$n" up master "$name" type veth peer name "$name" netns n$n
    ip -n n$n address add "${network#*=}.$n/24" dev "$name"
    ip -n n$n link set "$name" up
  done
  echo "10.200.0.$n n$n" >>/run/hosts
done
mount --bind /run/hosts /etc/hosts

export PYTHONPATH=$PWD/src:$PWD TRAINLANE_FABRIC_BED=1
# Not by exec: as the first process, this shell reaps what the nodes leave.
if [ "${1:-}" = screenshot ]; then
  "$python" -m tests.fabric.screenshot docs/report.png
else
  "$python" -m pytest -o addopts=--import-mode=importlib -o testpaths=tests/fabric -rP "$@"
fi
