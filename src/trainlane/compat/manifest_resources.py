"""A container's requests and limits, as settings that give the same ones."""

import math
import re
from decimal import Decimal

from kubernetes.utils import parse_quantity

from trainlane import console
from trainlane.compat.manifest_fields import Draft, Fields
from trainlane.errors import InputError

_GPU = re.compile(r"(nvidia|amd)\.com/(gpu(\..+)?|mig-.+)")
_RDMA = re.compile(r"roce|rdma|sriov|mellanox|mlnx|hostdev|^openshift\.io/")
_OTHER_ACCELERATOR = re.compile(r"gpu|neuron|gaudi|tpu|npu|ascend", re.IGNORECASE)


def quantity(text: str, where: Fields) -> Decimal:
    try:
        amount: Decimal = parse_quantity(text)
        if 0 <= amount < 1 << 63:
            return amount
    except (ValueError, ArithmeticError):
        pass
    raise InputError(f"{where.draft.origin}: '{text}' in {where.path} is not a quantity, such as 2, 500m or 64Gi.")


def _amounts(resources: Fields, side: str) -> dict[str, str]:
    amounts = {}
    for name, text in resources.texts(side).items():
        if not resources.draft.is_placeholder(text):
            amounts[name] = text
        elif _GPU.fullmatch(name):
            amounts[name] = "1"
    return {name: text for name, text in amounts.items() if text}


class Resources:
    def __init__(self, container: Fields) -> None:
        self._fields = fields = container.section("resources")
        self._requests, self._limits = _amounts(fields, "requests"), _amounts(fields, "limits")
        amounts = self._requests | self._limits
        self._amounts = {name: text for name, text in amounts.items() if quantity(text, fields)}
        self._gpu = next(filter(None, map(_GPU.fullmatch, self._amounts)), None)
        self.gpus = int(quantity(amounts[self._gpu[0]], fields)) if self._gpu else 0

    def _carry_differences(self, draft: Draft) -> None:
        """The settings give each resource a request and an equal limit. Kubernetes insists on that for devices."""
        requests = {
            name: text
            for name, text in self._requests.items()
            if quantity(text, self._fields) != quantity(self._amounts.get(name, "0"), self._fields)
        }
        unlimited = [name for name in self._amounts if name not in self._limits and "/" not in name]
        sides = {"requests": requests, "limits": dict.fromkeys(unlimited)}
        if patch := {side: amounts for side, amounts in sides.items() if amounts}:
            draft.patch_container(resources=patch)

    def _carry_gpus(self, amounts: dict[str, str], draft: Draft) -> None:
        values, processes = draft.values, draft.values["cluster.procs_per_node"]
        wants_cpu = values.pop("cluster.accelerator", "") == "cpu"
        if not self._gpu:
            if others := [name for name in amounts if _OTHER_ACCELERATOR.search(name)]:
                draft.note(f"{', '.join(others)}: kept, but Trainlane's own checks and loop use the CPU on such nodes")
            return
        values["cluster.accelerator"] = "cpu" if wants_cpu else self._gpu[1]
        if wants_cpu:
            return
        usual = f"{self._gpu[1]}.com/gpu"
        if self._gpu[0] == usual and self.gpus == processes:
            del amounts[usual]
        else:
            amounts.setdefault(usual, "0")
        if processes > self.gpus:
            draft.note(
                f"a node has {processes} processes for {console.count(self.gpus, 'GPU')}, which Trainlane refuses; "
                "lower cluster.procs_per_node, or add GPUs in cluster.resources"
            )
        if values.get("network.rdma") == "auto" and values["cluster.nodes"] > 1:
            values["network.rdma"] = "require"  # it is what ENABLE_RDMA asked for

    def carry(self, draft: Draft) -> None:
        """Call it last, as the number of GPUs follows from that of the processes wherever the two agree."""
        self._carry_differences(draft)
        amounts = dict(self._amounts)
        for name, key in (("cpu", "cluster.cpus"), ("memory", "cluster.memory")):
            if name in amounts:
                amount = quantity(amounts.pop(name), self._fields)
                draft.values[key] = float(amount) if name == "cpu" else math.ceil(amount)
            else:
                amounts[name] = "0"  # takes our default away
        if unset := [name for name in ("cpu", "memory") if name in amounts]:
            draft.note(
                f"the job asked for no {' or '.join(unset)}, and neither do the nodes; to use cluster.cpus or "
                "cluster.memory, remove its 0 from cluster.resources"
            )
        self._carry_gpus(amounts, draft)
        rdma = {name: amounts.pop(name) for name in list(amounts) if _RDMA.search(name)}
        draft.put("network.rdma_resource", [f"{name}={count}".removesuffix("=1") for name, count in rdma.items()])
        draft.put("cluster.resources", amounts)
