#!/bin/bash
# Test on Soft-RoCE and NFS, in a virtual machine that has no network card.
#
#   run.sh [PYTEST_ARGS]   install what is missing, and test
#   run.sh install         only fetch the programs, which needs no VENV yet
#
# Needs root and Debian. VENV names the virtual environment with the dev extra (default: .venv), and SOURCE the
# folder that holds the package to test (default: src).
set -euo pipefail
cd "$(dirname "$0")/../.."
die() { echo "$*" >&2; exit 2; }
((EUID == 0)) || die "These tests need root, to install the guest's programs."

# The guest runs the host's programs. nfs-kernel-server must not start here.
packages=(qemu-system-x86 busybox-static kmod cpio iproute2 ibverbs-utils ibverbs-providers nfs-kernel-server nfs-common)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
  apt-get update -qq
  RUNLEVEL=1 DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${packages[@]}" >/dev/null
fi
[ "${1:-}" != install ] || exit 0

venv=$(realpath -ms "${VENV:-.venv}") source=$(realpath "${SOURCE:-src}")
[ -x "$venv/bin/pytest" ] || die "$venv has no pytest. Set VENV to an environment with the dev extra."
prefix=$("$venv/bin/python" -c 'import sys; print(sys.base_prefix)')
script=$(mktemp); trap 'rm "$script"' EXIT
{
  cat tests/vm/guest.sh
  printf 'cd %q\n' "$PWD"
  printf '%q ' env PYTHONPATH="$source" PYTHONDONTWRITEBYTECODE=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$venv/bin/python" \
    -m pytest -c /dev/null --rootdir . --noconftest -p no:cacheprovider --color=no --tb=short "${@:-tests/vm}"
} >"$script"
VM_CORES=2 VM_SECONDS=1200 tests/vm/vm.sh "$script" "$PWD" "$venv" "$prefix" "$(dirname "$source")"
