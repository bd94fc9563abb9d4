"""Logs as NCCL and RCCL would write them, composed from the formats in their source. None was recorded."""

_IB = "NET/IB : Using [0]mlx5_4:1/{0} [1]mlx5_10:1/{0} [RO]; OOB net1:10.1.0.2<0>"
_SOCKET = ["NET/IB : No device found.", "NET/Socket : Using [0]net1:10.1.0.2<0>", "Using network Socket"]
_OFI = ["NET/OFI Using aws-ofi-rccl 1.4.0", "NET/OFI Selected Provider is {} (found 4 nics)"]


def _channels(*ways):
    return [f"Channel 0{n}/0 : 0[0] -> 8[0] [{('send', 'receive')[n % 2]}] via {way}" for n, way in enumerate(ways)]


_KINDS = {
    "roce": [
        _IB.format("RoCE"),
        "GPU Direct RDMA Enabled for HCA 0 'mlx5_4'",
        "Using network IB",
        *_channels("NET/IB/0", "NET/IB/1"),
    ],
    "gpudirect": [
        _IB.format("RoCE"),
        "Using network IB",
        *_channels("NET/IB/0(3)/GDRDMA(PCI)", "NET/IB/0/GDRDMA/Shared"),
    ],
    "half-direct": [_IB.format("RoCE"), "Using network IB", *_channels("NET/IB/0/GDRDMA", "NET/IB/0")],
    "infiniband": [_IB.format("IB"), "Using network IBext_v8", *_channels("NET/IBext_v8/1/GDRDMA")],
    "socket": [*_SOCKET, *_channels("NET/Socket/0", "NET/Socket/0")],
    "slingshot": [
        _OFI[0],
        _OFI[1].format("cxi"),
        "Using network AWS Libfabric",
        "Channel 00/0 : 7[d6000] -> 8[c1000] [send] via NET/AWS Libfabric/2/GDRDMA comm 0x14d0 nRanks 16",
    ],
    "libfabric-tcp": [_OFI[1].format("tcp;ofi_rxm"), "Using network Libfabric", *_channels("NET/Libfabric/0")],
    "one-node": [_IB.format("RoCE"), "Using network IB", "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read"],
}

TIMED_OUT = (
    "NCCL WARN NET/IB : Got completion from peer 10.1.0.3<41236> with error 12, opcode 0, len 0, vendor err 129 (Recv)",
    "NCCL WARN NET/IB: Got completion from peer 10.1.0.3<41236> with status=IBV_WC_RETRY_EXC_ERR(12) "
    "opcode=IBV_WC_SEND(0) vendor_err=129 localGid ::ffff:10.1.0.2 hca mlx5_4",
)


def log(kind, rank=0):
    start = f"ncclCommInitRankConfig comm 0x5a0 rank {rank} nranks 4 cudaDev 0 nvmlDev 0 busId 1b000 - Init START"
    return "".join(f"host:71:98 [0] NCCL INFO {line}\n" for line in (start, *_KINDS[kind]))
