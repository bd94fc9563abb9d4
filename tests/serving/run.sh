#!/bin/bash
# Test against a real MLflow server, KServe's model server and `transformers serve`. Nothing has a route out.
#
#   run.sh [PYTEST_ARGS]   install what is missing, and test
#   run.sh install         only fetch the servers, which needs no VENV yet
#
# Needs root and Debian.
#   VENV  the virtual environment with the dev extra (default: .venv)
#   W     where the servers are kept (default: trainlane-servers in TMPDIR or /var/tmp)
set -euo pipefail
cd "$(dirname "$0")/../.."
die() { echo "$*" >&2; exit 2; }
python=$(realpath -ms "${VENV:-.venv}")/bin/python
export TRAINLANE_SERVERS=${W:-${TMPDIR:-/var/tmp}/trainlane-servers}

if [ "${1:-}" != --inside ]; then
  [ "$(id -u)" = 0 ] || die "These tests need root, for a network namespace: KServe listens on every address."
  dpkg -s iproute2 python3-venv >/dev/null 2>&1 || { apt-get update -qq; apt-get install -qq -y iproute2 python3-venv; }
  # They need other versions of pyarrow and psutil than we do.
  servers=(mlflow==3.19.0 kserve==0.21.0 onnxruntime==1.32.0)
  if [ "$(cat "$TRAINLANE_SERVERS/installed" 2>/dev/null)" != "${servers[*]}" ]; then
    /usr/bin/python3 -m venv --clear "$TRAINLANE_SERVERS"
    "$TRAINLANE_SERVERS/bin/pip" install -qq --no-compile "${servers[@]}"
    echo "${servers[*]}" >"$TRAINLANE_SERVERS/installed"
  fi
  [ "${1:-}" != install ] || exit 0
  [ -x "$python" ] || die "$python is missing. Set VENV to an environment with the dev extra."
  exec unshare --net --pid --fork --kill-child --mount-proc tests/serving/run.sh --inside "$@"
fi
shift

ip link set lo up
export MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false # seven more processes, for features that we do not use
# Not by exec: as the first process, this shell reaps what the servers leave.
PYTHONPATH=$PWD/src "$python" -m pytest -o addopts=--import-mode=importlib -o testpaths=tests/serving "$@"
