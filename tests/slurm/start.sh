#!/bin/bash
# Start munged, slurmctld and two slurmd, without accounting. Run it inside a sandbox, which they end with.
# Each node has its own network, host name, /tmp and core.
set -euo pipefail; . "$(dirname "$0")/../cluster/bed/env.sh"
D=$S/slurm
export SLURM_CONF=$D/slurm.conf

if [ "${1:-}" = node ]; then
  hostname "$2"
  for kept in "$REPO" "$VENV" "$W"; do
    [[ $kept != /tmp/* ]] || { mkdir -p "$D/$2/tmp${kept#/tmp}"; mount --bind "$kept" "$D/$2/tmp${kept#/tmp}"; }
  done
  mount --rbind "$D/$2/tmp" /tmp
  exec slurmd -D -N "$2"
fi

[ "$(hostname)" = node1 ] && [ -e "$S/ready" ] || die "This belongs inside the sandbox. Use tests/slurm/run.sh."
[ ! -e "$SLURM_CONF" ] || exit 0
mkdir -p "$D"/{controller,n1/tmp,n2/tmp} /run/munge
# The nodes claim LUMI-G's size, so that its recipe is accepted and jobs run side by side. The GPUs are empty files.
for gpu in {0..15}; do mknod /run/gpu$gpu c 1 3; done
echo "Name=gpu File=/run/gpu[0-15]" >"$D/gres.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=bed
SlurmctldHost=node1(10.203.0.1)
SlurmUser=root
AuthType=auth/munge
# A requeued job waits until its old credential has expired.
AuthInfo=socket=/run/munge/socket,cred_expire=10
StateSaveLocation=$D/controller
SlurmdSpoolDir=$D/%n
SlurmctldPidFile=$D/controller.pid
SlurmdPidFile=$D/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
MessageTimeout=30
NodeName=n[1-2] CPUs=128 RealMemory=1000000 Gres=gpu:16
PartitionName=small Nodes=ALL MaxTime=3-00:00:00 Default=YES
PartitionName=standard-g Nodes=ALL MaxTime=2-00:00:00
CONF

ip link add slurm0 address 02:00:00:00:00:02 type bridge
ip addr add 10.203.0.1/24 dev slurm0; ip link set slurm0 up
mungekey -c -k /run/munge/key
daemon munged munged -F --key-file /run/munge/key --socket /run/munge/socket --pid-file /run/munge/pid \
  --seed-file /run/munge/seed
for n in 1 2; do
  ip netns add n$n; ip link add slurm$n type veth peer name eth0 netns n$n; ip link set slurm$n master slurm0 up
  ip -n n$n addr add 10.203.0.1$n/24 dev eth0; ip -n n$n link set eth0 up; ip -n n$n link set lo up
  echo "10.203.0.1$n n$n" >>/etc/hosts # the sandbox's own copy
done
wait_for 10 test -S /run/munge/socket
daemon slurmctld slurmctld -D -c
read -ra cores < <("$VENV/bin/python" -c 'import os; print(*os.sched_getaffinity(0))')
for n in 1 2; do
  daemon slurmd-$n taskset -c "${cores[n % ${#cores[@]}]}" nsenter --net=/run/netns/n$n unshare --uts --mount "$0" node n$n
done
are_idle() { [ "$(timeout 5 sinfo -h -p small -o '%t %D')" = "idle 2" ]; }
wait_for 60 are_idle
