#!/bin/bash
# sandbox.sh up | run COMMAND... | down
# Network, mount, pid and cgroup namespaces with no route out, in which no host-wide setting changes.
set -euo pipefail; . "$(dirname "$0")/env.sh"

# Children of the caller's own cgroups, so that outer limits still apply.
new_cgroups() {
  local name; name=trainlane-testbed-$(md5sum <<<"$W" | cut -c1-8)
  while IFS=: read -r _ controller path; do
    controller=${controller#name=}
    echo "/sys/fs/cgroup/${controller:-unified}${path%/}/$name"
  done </proc/self/cgroup
}

join_cgroups() { while read -r group; do echo $$ >"$group/cgroup.procs"; done <"$S/cgroups"; }

# Membership proves that a process is ours, which a pid file from a killed run does not.
remove_cgroup() {
  [ -d "$1" ] || return 0
  find "$1" -name cgroup.procs -exec cat {} + | xargs -r kill -KILL || true
  find "$1" -depth -type d -delete
}

mount_cgroups() {
  umount -R /sys/fs/cgroup
  mount -t sysfs -o ro sysfs /sys 2>/dev/null || mount -t sysfs sysfs /sys
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while IFS=: read -r _ controller _; do
    folder=${controller#name=}; folder=/sys/fs/cgroup/${folder:-unified}; mkdir "$folder"
    case $controller in
      "") mount -t cgroup2 cgroup2 "$folder" ;;
      name=*) mount -t cgroup -o "none,$controller" cgroup "$folder" ;;
      *) mount -t cgroup -o "$controller" cgroup "$folder" ;;
    esac
  done </proc/self/cgroup
}

# Host-wide sysctls are read-only here, with fakes that hold the values that the kubelet wants.
shield_sysctls() {
  for folder in /proc/sys/{vm,kernel}; do mount --bind $folder $folder; mount -o remount,bind,ro $folder; done
  for pair in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=/run/standin.$(basename "${pair%=*}")
    echo "${pair#*=}" >"$file"; mount --bind "$file" "/proc/sys/${pair%=*}"
  done
}

case $1 in
up)
  mkdir -p "$S"; new_cgroups >"$S/cgroups"
  while read -r group; do
    mkdir -p "$group"
    case $group in
      /sys/fs/cgroup/cpuset/*) for f in cpus mems; do cat "$group/../cpuset.$f" >"$group/cpuset.$f"; done ;;
      /sys/fs/cgroup/cpu[/,]*) echo 4096 >"$group/cpu.shares" ;; # else a whole cluster weighs as one process
      /sys/fs/cgroup/memory/*) echo 8G >"$group/memory.limit_in_bytes" ;;
    esac
  done <"$S/cgroups"
  join_cgroups
  daemon sandbox unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc \
    --propagation private "$BED/sandbox.sh" init
  wait_for 10 test -e "$S/ready"
  pgrep -P "$(cat "$S/sandbox.pid")" >"$S/init.pid" ;;
init)
  hostname node1; ip link set lo up
  ip link add cni0 address 02:00:00:00:00:01 type bridge # else its address changes as pods come and go
  ip addr add $NODE_IP/24 dev cni0; ip link set cni0 up
  mount_cgroups
  for folder in /run /var/lib /var/log; do mount -t tmpfs tmpfs $folder; done # the daemons' hard-coded paths
  printf '127.0.0.1 localhost\n%s node1\n' $NODE_IP >"$S/hosts"; mount --bind "$S/hosts" /etc/hosts
  echo "nameserver $NODE_IP" >"$S/resolv.conf"; mount --bind "$S/resolv.conf" /etc/resolv.conf
  shield_sysctls
  mount --make-rshared / # new peer groups: nothing propagates to the host
  touch "$S/ready"
  while :; do sleep 3600 & wait; done ;; # bash as PID 1 reaps orphans
run)
  shift
  init=$(cat "$S/init.pid" 2>/dev/null) && grep -qsx "$init" "$(head -1 "$S/cgroups")/cgroup.procs" ||
    die "The test bed is down. Start it with: tests/cluster/run.sh up"
  join_cgroups
  exec nsenter -t "$init" -n -m -p -u -i -C --wdns="$REPO" "$@" ;;
down)
  if [ -f "$S/cgroups" ]; then
    while read -r group; do wait_for 30 remove_cgroup "$group"; done <"$S/cgroups"
  fi
  rm -rf --one-file-system "$S" ;;
esac
