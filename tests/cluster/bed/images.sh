#!/bin/bash
# Build busybox, a Debian base and, on that, images/Containerfile. Each is skipped if its inputs are unchanged.
# Run outside the sandbox, as apt needs the network, and in a mount namespace of its own.
set -euo pipefail; . "$(dirname "$0")/env.sh"
mkdir -p "$W/images"; cd "$REPO"
mount -t tmpfs tmpfs /var/lib # buildah keeps a cache there

b() { buildah --root "$W/buildah/store" --runroot "$W/buildah/run" --storage-driver overlay "$@"; }

archive() {
  rm -f "$W/images/partial"
  b push -q "localhost/$1:test" "docker-archive:$W/images/partial:localhost/$1:test"
  mv "$W/images/partial" "$W/images/$1.tar"
}

build_busybox() {
  local container root; container=$(b from scratch); root=$(b mount "$container")
  mkdir "$root/bin"; cp /bin/busybox "$root/bin/"
  for applet in $(busybox --list | grep -vx busybox); do ln -s busybox "$root/bin/$applet"; done
  b config --env PATH=/bin --cmd 'sleep 2147483647' "$container" # so that it serves as the pause image too
  b commit -q --rm "$container" localhost/busybox:test
  archive busybox
}

# Its Python finds every dependency in the mounted packages of VENV, so pip downloads nothing.
# Python does not read that folder's own .pth files, so the editable checkout stays out of sight.
build_base() {
  local container root; container=$(b from scratch); root=$(b mount "$container")
  tar -C "$W/rootfs" --exclude='./var/cache/apt/archives/*.deb' --exclude='./var/lib/apt/lists/*_*' \
    --exclude='./dev/*' --exclude='./usr/share/doc' --exclude='./usr/share/locale' -c . | tar -C "$root" -x
  mkdir -p "$root/usr/local/lib/$python/dist-packages"
  echo $HOST_PACKAGES >"$root/usr/local/lib/$python/dist-packages/host.pth"
  printf '[install]\nno-index = true\nno-build-isolation = false\n' >"$root/etc/pip.conf" # pip inverts the second
  b config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  b commit -q --rm "$container" localhost/base:test
}

build_trainlane() {
  b build --layers --force-rm --pull-never --network host --isolation chroot -v "$(site_packages):$HOST_PACKAGES:ro" \
    --build-arg BASE_IMAGE=localhost/base:test -f images/Containerfile -t localhost/trainlane:test .
  archive trainlane
  b rmi --prune
}

# refresh NAME INPUTS
refresh() {
  local stamp=$W/images/$1.inputs log=$W/log/image-$1.log
  [ "$(cat "$stamp" 2>/dev/null)" != "$2" ] || return 0
  echo "Building the $1 image. Its log is $log."
  rm -f "$stamp"
  trap "tail -20 ${log@Q} >&3" EXIT
  "build_$1" >"$log" 2>&1
  trap - EXIT
  echo "$2" >"$stamp"
}

python=$(readlink "$W/rootfs/usr/bin/python3")
[ -d "$VENV/lib/$python" ] || die "Pods run Debian's $python on the packages of $VENV, so make that with $python."
script=$(md5sum <"$BED/images.sh")
sources=$(find src/trainlane components pipelines pyproject.toml constraints.txt README.md LICENSE images/Containerfile \
  .dockerignore -name __pycache__ -prune -o -type f -print0 | sort -z | xargs -0 md5sum | md5sum)
exec 3>&2
refresh busybox "$script"
refresh base "$script"
refresh trainlane "$script $sources"
