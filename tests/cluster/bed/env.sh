# Settings and helpers that every script of the test bed sources.
BED=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
REPO=$(cd "$BED/../../.." && pwd)
W=$(realpath -m "${W:-${TMPDIR:-/var/tmp}/trainlane-testbed}") # programs, images and logs: kept between runs
S=$W/state                                                     # one cluster: removed with it
VENV=$(realpath -ms "${VENV:-$REPO/.venv}")
NODE_IP=10.200.0.1               # exists only inside the sandbox
HOST_PACKAGES=/opt/host-packages # where builds and pods see the packages of VENV
CRDS=(pytorchjobs trainjobs trainingruntimes sriovnetworks sriovnetworknodepolicies)
export W VENV PATH=$W/conda/bin:$PATH

die() { echo "$*" >&2; exit 1; }
k() { kubectl --kubeconfig "$S/admin.conf" --cache-dir "$S/kcache" "$@"; }
c() { ctr --address "$S/containerd.sock" -n k8s.io "$@"; }
site_packages() { "$VENV/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
crd() { ls "$TRAINLANE_CRDS"/*"$1"*.yaml | sort -V | tail -1; } # the newest file with this in its name

# daemon NAME COMMAND...
daemon() {
  local name=$1; shift
  setsid "$@" </dev/null >>"$W/log/$name.log" 2>&1 &
  echo $! >"$S/$name.pid"
}

# wait_for SECONDS COMMAND...
wait_for() {
  local end=$((SECONDS + $1)); shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < end)) || die "Timed out waiting for: $*. The logs are in $W/log."
    sleep 0.2
  done
}
