#!/bin/bash
# Install Slurm, Lmod and Apptainer, and build images/trainlane.def. Only what is missing or has changed is done.
set -euo pipefail; . "$(dirname "$0")/../cluster/bed/env.sh"
cd "$REPO"
exec 3>&2 >"$W/log/install.log" 2>&1
trap '(($? == 0)) || tail -20 "$W/log/install.log" >&3' EXIT

packages=(slurmctld slurmd slurm-client munge lmod iproute2 mmdebstrap)
if [ "$(dpkg-query -W -f '${db:Status-Status}\n' "${packages[@]}" | grep -cx installed)" != ${#packages[@]} ]; then
  apt-get update -q
  DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends -o DPkg::Lock::Timeout=300 "${packages[@]}"
fi

[ -x "$W/conda/bin/apptainer" ] || micromamba create -qy -p "$W/conda" -c conda-forge apptainer=1.4.5

# The base's Python finds every dependency in the bound packages of VENV, so pip downloads nothing.
if [ ! -d "$W/base" ]; then
  rm -rf --one-file-system "$W/base.partial"
  unshare --mount mmdebstrap --variant=apt --include=python3,python3-pip --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    bookworm "$W/base.partial" "deb http://deb.debian.org/debian bookworm main"
  mkdir -p "$W/base.partial"{$HOST_PACKAGES,/usr/local/lib/python3.11/dist-packages}
  echo $HOST_PACKAGES >"$W/base.partial/usr/local/lib/python3.11/dist-packages/host.pth"
  printf '[install]\nno-index = true\nno-build-isolation = false\n' >"$W/base.partial/etc/pip.conf"
  chown -hR 0:0 "$W/base.partial"; rm -r "$W"/base.partial/dev/* # a user namespace has one user, and makes no devices
  mv "$W/base.partial" "$W/base"
fi

[ "${1:-}" != programs ] || exit 0

inputs=$(find src/trainlane components pipelines pyproject.toml constraints.txt images/trainlane.def -type f ! -name '*.pyc' -print0 |
  sort -z | xargs -0 cat | md5sum)
if [ "$(cat "$W/image.inputs")" != "$inputs" ]; then
  rm -f "$W/image.inputs"
  # In a user namespace, as Apptainer builds for a user without root.
  APPTAINER_TMPDIR=$W APPTAINER_CONFIGDIR=$W/apptainer APPTAINER_CACHEDIR=$W/apptainer \
    unshare --map-root-user --mount apptainer build --force --mksquashfs-args '-noD -noF' --bind "$(site_packages):$HOST_PACKAGES:ro" \
    --build-arg BOOTSTRAP=localimage --build-arg BASE="$W/base" "$W/trainlane.sif" images/trainlane.def
  echo "$inputs" >"$W/image.inputs"
fi
