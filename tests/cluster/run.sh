#!/bin/bash
# Run the cluster tests on a real one-node Kubernetes, in a sandbox with no route out.
#
#   run.sh [PYTEST_ARGS]       install, start, test, and always stop
#   run.sh install             only fetch the programs, which needs no VENV yet
#   run.sh up | down           keep a test bed alive while you work
#   run.sh test [PYTEST_ARGS]  test on it, after rebuilding the image if the source changed
#   run.sh kubectl ARGS        look into it
#
# Needs root, Debian 12, cgroup v1 and micromamba.
#   TRAINLANE_CRDS  a folder with the operators' CRDs, which docs/testing.md lists
#   VENV            the virtual environment whose pytest and packages are used (default: .venv)
#   W               where programs, images and logs are kept (default: trainlane-testbed in TMPDIR or /var/tmp)
set -euo pipefail; . "$(dirname "$0")/bed/env.sh"
umask 022 # pods read the image as other users

inside() { "$BED/sandbox.sh" run "$@" 9>&-; }
down() { "$BED/sandbox.sh" down; }

check() {
  [ -n "${TRAINLANE_CRDS:-}" ] || die "Set TRAINLANE_CRDS to a folder with the CRDs that docs/testing.md lists."
  for name in "${CRDS[@]}" trainjobs-v2.{1,3} inferenceservices; do
    crd "$name" >/dev/null 2>&1 || die "$TRAINLANE_CRDS has no *$name*.yaml. docs/testing.md says where it is published."
  done
  TRAINLANE_CRDS=$(realpath "$TRAINLANE_CRDS")
  [ -x "$VENV/bin/pytest" ] || die "$VENV has no pytest. Set VENV to an environment with the dev extra."
  [ -x "$REPO/.venv-client/bin/trainlane" ] || die "The light install is missing. Run \`make install-client\`."
  [ -d /sys/fs/cgroup/memory ] || die "The test bed needs cgroup v1."
}

up() {
  down # whatever a killed run left
  rm -f "$W"/log/*.log
  "$BED/install.sh" 9>&-
  "$BED/sandbox.sh" up 9>&-
  inside "$BED/control-plane.sh" up
  inside "$BED/node.sh" up
  echo "The test bed is up after $SECONDS s. Its logs are in $W/log."
}

run_tests() {
  # Most tests wait much of the time, so three run side by side.
  # testpaths applies only when the arguments name no test. No client may find a cluster by default.
  inside env -u KUBERNETES_SERVICE_HOST -u KUBERNETES_SERVICE_PORT KUBECONFIG=/dev/null TRAINLANE_BED="$S" \
    PYTHONPATH="$REPO/src" "$VENV/bin/pytest" \
    -o addopts=--import-mode=importlib -o testpaths=tests/cluster -n 3 --maxschedchunk 1 "$@"
}

((EUID == 0)) || die "The cluster tests need root, for namespaces and containerd. \`make test\` does not."
if [ "${1:-}" = kubectl ]; then
  shift; inside kubectl --kubeconfig "$S/admin.conf" --cache-dir "$S/kcache" "$@"; exit
fi

# Nothing in the sandbox inherits the lock (9>&-), so a killed run frees it.
mkdir -p "$W/log"; exec 9>"$W/lock"
flock -n 9 || { echo "Waiting for another run that uses $W."; flock 9; }

case ${1:-} in
up) check; trap down EXIT; up; trap - EXIT ;;
install) "$BED/install.sh" programs 9>&- ;;
down) down ;;
test)
  shift
  inside true; unshare --mount "$BED/images.sh"; inside "$BED/node.sh" import
  run_tests "$@" ;;
*) check; trap down EXIT; up; run_tests "$@" ;;
esac
