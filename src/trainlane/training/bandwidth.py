"""Times collectives. Messages grow only until one takes long enough to time, so a slow link costs little."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist

from trainlane import console
from trainlane.training.world import World
from trainlane.workspace.observations import Finding, Probe

_SMALLEST = 64 << 10
_LARGEST = {"cpu": 4 << 20, "cuda": 256 << 20}
_LONG_ENOUGH = 0.04
_SLOW = 0.5  # of the median node's bandwidth


def _seconds(world: World, action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    if world.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def _measure(
    world: World, prepare: Callable[[torch.Tensor], Callable[[], object]], agree: Callable[[float], float]
) -> tuple[int, float]:
    """A message's size and its best time. `agree` gives all who take part the same time, and so the same course."""
    size = _SMALLEST
    agree(_seconds(world, prepare(torch.zeros(size // 4, device=world.device))))  # peers connect at first use
    while True:
        action = prepare(torch.zeros(size // 4, device=world.device))
        seconds = agree(_seconds(world, action))
        if seconds >= _LONG_ENOUGH or size >= _LARGEST[world.device.type]:
            seconds = min(seconds, agree(_seconds(world, action)))  # a larger message may have opened new channels
        if seconds >= _LONG_ENOUGH or size >= _LARGEST[world.device.type]:
            return size, seconds
        size *= 4


def all_reduce(world: World) -> tuple[int, float]:
    """The message's size, and the bus bandwidth as nccl-tests defines it."""

    def slowest(seconds: float) -> float:
        shared = torch.tensor([seconds], device=world.device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.item()

    size, seconds = _measure(world, lambda message: lambda: dist.all_reduce(message), slowest)
    torch.cuda.empty_cache()
    return size, size / seconds * 2 * (world.size - 1) / world.size


def _swap(message: torch.Tensor, peer: int) -> torch.Tensor:
    answer = torch.empty_like(message)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, message, peer), dist.P2POp(dist.irecv, answer, peer)]):
        work.wait()
    return answer


def _link(world: World, peer: int) -> float:
    def slower(seconds: float) -> float:
        own = torch.tensor([seconds], device=world.device)
        return max(own.item(), _swap(own, peer).item())

    size, seconds = _measure(world, lambda message: lambda: _swap(message, peer), slower)
    return size / seconds


def by_node(world: World, nodes: int) -> list[float]:
    """An all-reduce is as slow for everyone. So each node's first rank also swaps messages with its two neighbours
    in a ring: only a slow node has no fast link. With two nodes, neither could be blamed."""
    if nodes < 3:
        return []
    node, place = divmod(world.rank, world.size // nodes)
    speeds = torch.zeros(nodes, device=world.device)
    if place == 0:
        # Link n joins node n to the next. Even links go first, so that pairs work side by side.
        for link in sorted((node, (node - 1) % nodes), key=lambda link: (link % 2, link)):
            peer = (node + 1) % nodes if link == node else link
            speeds[node] = max(speeds[node].item(), _link(world, peer * (world.size // nodes)))
    dist.all_reduce(speeds)
    torch.cuda.empty_cache()
    return speeds.tolist()


def findings(probe: Probe, hosts: Mapping[int, str]) -> Iterator[Finding]:
    if probe.bus_bandwidth:
        speed = f"{console.size(probe.bus_bandwidth)}/s"
        message = f"An all-reduce of {console.size(probe.message_bytes)} reached a bus bandwidth of {speed}."
        yield Finding(check="all-reduce", level="ok", message=message)
    usual = statistics.median_high(probe.node_bandwidths or [0])
    for node, own in enumerate(probe.node_bandwidths):
        if own < _SLOW * usual:
            yield Finding(
                check="slow-node",
                level="warning",
                message=f"Node {node} ({hosts.get(node, 'unknown')}) is slow: it exchanges {console.size(own)}/s "
                f"with its neighbours, where the usual is {console.size(usual)}/s.",
                fix="Check its link speed, cable and switch port, or keep jobs off that host.",
            )
