# What the guest has before the tests start.
set -e
modprobe -a rdma_rxe ib_uverbs crc32_generic veth macvlan nfsd nfsv4
ip link set lo up

# Two Soft-RoCE devices at the ends of one cable. They share a namespace, as the driver works only in the first.
sysctl -q net.ipv4.conf.all.accept_local=1
ip link add net1 type veth peer name net2
for n in 1 2; do
  ip addr add 192.168.1.$n/24 dev net$n; ip link set net$n up
  rdma link add rxe$n type rxe netdev net$n
done

# Two pods on the first device.
for n in 1 2; do
  ip netns add pod$n
  ip link add link net1 name mv$n type macvlan mode bridge; ip link set mv$n netns pod$n name net1
  ip -n pod$n addr add 192.168.1.1$n/24 dev net1; ip -n pod$n link set net1 up
done

# One export, as two clients with caches of their own see it: /a and /b.
mkdir -p /srv/x /a /b /var/lib/nfs/v4recovery; touch /var/lib/nfs/{etab,rmtab}
mount -t nfsd none /proc/fs/nfsd; mount -t tmpfs none /srv/x
exportfs -o rw,no_root_squash,no_subtree_check,fsid=0,insecure 127.0.0.0/8:/srv/x
rpc.mountd -N 2 -N 3; rpc.nfsd -N 3 --grace-time 10 --lease-time 10 2
# With one minor version the server would take them for one client, and not recall the delegations of one for the other.
mount -t nfs4 -o vers=4.2 127.0.0.1:/ /a; mount -t nfs4 -o vers=4.1 127.0.0.1:/ /b
