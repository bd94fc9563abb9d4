#!/bin/bash
# Run the Slurm tests on a real controller and two nodes, in a sandbox with no route out.
#
#   run.sh [PYTEST_ARGS]       install, start, test, and always stop
#   run.sh install             only fetch the programs, which needs no VENV yet
#   run.sh up | down           keep a test bed alive while you work
#   run.sh test [PYTEST_ARGS]  test on it
#   run.sh exec COMMAND...     look into it, as with: run.sh exec squeue
#
# Needs root, Debian 12, cgroup v1 and micromamba.
#   VENV  the virtual environment whose pytest and packages are used (default: .venv)
#   W     trainlane-testbed in TMPDIR or /var/tmp by default. Programs and logs are kept in its folder slurm.
set -euo pipefail
HERE=$(cd "$(dirname "$0")" && pwd)
W=${W:-${TMPDIR:-/var/tmp}/trainlane-testbed}/slurm
. "$HERE/../cluster/bed/env.sh"

inside() { "$BED/sandbox.sh" run env SLURM_CONF="$S/slurm/slurm.conf" "$@" 9>&-; }
down() { "$BED/sandbox.sh" down; }

up() {
  [ -x "$VENV/bin/pytest" ] || die "$VENV has no pytest. Set VENV to an environment with the dev extra."
  [ -d /sys/fs/cgroup/memory ] || die "The test bed needs cgroup v1."
  down # whatever a killed run left
  rm -f "$W"/log/*.log
  "$HERE/install.sh" 9>&-
  "$BED/sandbox.sh" up 9>&-
  inside "$HERE/start.sh"
  echo "Slurm is up after $SECONDS s. Its logs are in $W/log."
}

run_tests() {
  # The tests wait much of the time, so they run side by side. /tmp is each node's own, and so holds no workspace.
  inside env TRAINLANE_SLURM_BED="$W" PYTHONPATH="$REPO/src" "$VENV/bin/pytest" --basetemp "$S/tests" \
    -o addopts=--import-mode=importlib -o testpaths=tests/slurm -n 3 --maxschedchunk 1 "$@"
}

((EUID == 0)) || die "The Slurm tests need root, for namespaces and slurmd. \`make test\` does not."
if [ "${1:-}" = exec ]; then shift; inside "$@"; exit; fi

mkdir -p "$W/log"; exec 9>"$W/lock"
flock -n 9 || { echo "Waiting for another run that uses $W."; flock 9; }

case ${1:-} in
up) trap down EXIT; up; trap - EXIT ;;
install) "$HERE/install.sh" programs 9>&- ;;
down) down ;;
test) shift; "$HERE/install.sh" 9>&-; run_tests "$@" ;;
*) trap down EXIT; up; run_tests "$@" ;;
esac
