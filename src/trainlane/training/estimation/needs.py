"""The arithmetic from a task's footprint to a rank's and a node's peak, for one layout."""

import math
import pkgutil
from pathlib import Path

import torch

from trainlane import host
from trainlane.settings import Settings
from trainlane.tasks import host_memory
from trainlane.tasks.footprint import Footprint
from trainlane.training.estimation.weights import weights_of
from trainlane.training.sharded import WHOLE_GRADIENTS
from trainlane.workspace.estimates import Estimate

Parts = dict[str, int]

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NODE_PROCESSES = 550 << 20  # the node command and torchrun
_GPU_CONTEXT = 1 << 30  # on the GPU: the context, the kernels, and NCCL's buffers
_GPU_LIBRARIES = 2 << 30  # on the host, in each rank
_COMPILER = 512 << 20  # likewise, with train.compile
_LOADER = 256 << 20  # two windows of samples
_FRAGMENTATION, _HEAP_FRAGMENTATION = 0.05, 0.25  # of what a pass allocates and frees
_POD_MARGIN = 1.2


def _total(parts: Parts) -> int:
    return sum(parts.values())


class Needs:
    def __init__(self, settings: Settings, folder: Path) -> None:
        """`folder` has the model's configuration."""
        train, cluster = settings.train, settings.cluster
        self._settings, self._train, self._cluster = settings, train, cluster
        self._precision = train.precision if train.precision != "auto" else "bf16" if cluster.has_gpus else "fp32"
        self._itemsize = _DTYPES[self._precision].itemsize
        share = math.ceil(train.global_batch(cluster.world_size) / cluster.world_size)
        self._passes = math.ceil(share / train.batch_size)
        self._micro_batch = math.ceil(share / self._passes)
        self._is_sharded = train.parallelism != "ddp"
        self._sharers = {"ddp": 1, "hybrid": cluster.processes, "fsdp": cluster.world_size}[train.parallelism]
        self.footprint: Footprint = pkgutil.resolve_name(settings.spec.footprint)(
            settings, folder, self._micro_batch, _DTYPES[self._precision]
        )
        self._weights = weights_of(self.footprint.model, self.footprint.four_bit)
        self._libraries = self.footprint.libraries + (_COMPILER if train.compile else 0)
        self._gradients = 4 * self._weights.whole.trained
        self._moments = 2 if train.optimizer == "adamw" else 1 if train.momentum else 0
        self._moments += bool(train.ema)  # the average is kept and saved as one more
        self._keeps_whole_gradients = not self._is_sharded or self._weights.whole.trained <= WHOLE_GRADIENTS

    def _state(self) -> Parts:
        """A rank's share of what lasts from step to step."""
        return {
            "weights": self._weights.whole.placed(self._itemsize) // self._sharers,
            "gradients": self._gradients // self._sharers,
            "optimizer": self._moments * self._gradients // self._sharers,
        }

    def _gathered(self) -> int:
        """One block computes while the next arrives in a buffer of its own."""
        weights = self._weights
        whole = weights.root.size + 2 * weights.block.size if self._is_sharded else weights.largest_four_bit
        return self._itemsize * whole

    def _step(self) -> Parts:
        """On the device, at the worse of the backward pass's two ends."""
        weights, footprint = self._weights, self.footprint
        parts = dict.fromkeys(self._state(), 0) if self._train.cpu_offload else self._state()
        if self._passes > 1 and self._keeps_whole_gradients:  # beside DDP's buckets, or FSDP's shares
            parts["gradients"] += self._gradients
        parts["gathered weights"] = self._gathered()
        if self._is_sharded:  # a group's gradients are copied into fp32 to be scattered, while the last one's travel
            scattering = (self._itemsize + 8) * weights.block.trained
            last = (self._itemsize + 4) * weights.root.trained + self._gradients // self._sharers // 2
        else:  # each is made apart from its bucket, and SGD's weight decay copies them all
            is_copied = self._train.optimizer == "sgd" and self._train.weight_decay
            scattering, last = 0, max(8 * weights.largest_trained, self._gradients if is_copied else 0)
        first = {"activations": footprint.activations, "temporary": footprint.temporary + scattering}
        return parts | max(first, {"temporary": last}, {"evaluation": footprint.evaluation}, key=_total)

    def _device(self) -> Parts:
        parts = self._step()
        passing = _total(parts) - sum(parts[name] for name in self._state())
        # A sharded rank on a CPU gives large buffers straight back to the kernel.
        share = _FRAGMENTATION if self._cluster.has_gpus or self._is_sharded else _HEAP_FRAGMENTATION
        runtime = _GPU_CONTEXT if self._cluster.has_gpus else self._libraries
        return parts | {"fragmentation": int(share * passing), "runtime": runtime}

    def _saving(self, memory: int) -> int:
        """A node's."""
        state = (1 + self._moments) * self._gradients // self._sharers
        on_host = self._train.cpu_offload or not self._cluster.has_gpus
        largest = 4 * self._weights.largest_trained // self._sharers
        return host_memory.for_saving(state, self._cluster.processes, memory, on_host=on_host, largest=largest)

    def _exporting(self) -> int:
        """Rank 0's."""
        weights, files = self._weights, self.footprint.export_files
        if not self.footprint.is_exported_in_pieces:
            return 2 * files
        return host_memory.for_exporting(files, files * weights.block.size // weights.whole.size, 4 * weights.largest)

    def _evaluating(self) -> int:
        """A node's. The merged model of a QLoRA run is scored from the host, unless it is known to fit the GPU."""
        size = self._itemsize * self._weights.whole.size
        is_merged = self._weights.whole.four_bit and self._settings.lora.merge
        return size // self._cluster.nodes if is_merged and 2 * size > (self._cluster.gpu_memory or 0) else 0

    def _on_gpus(self, memory: int) -> tuple[Parts, Parts]:
        processes, footprint = self._cluster.processes, self.footprint
        state = self._state() if self._train.cpu_offload else {}
        node = {
            "runtime": _NODE_PROCESSES + processes * (self._libraries + _GPU_LIBRARIES),
            "input": processes * (_LOADER + 8 * self._passes * footprint.batch),
            "offloaded": processes * _total(state),
        }
        phases = {
            "loading": processes * footprint.loading,
            "saving": self._saving(memory),
            "exporting": self._exporting(),
            "evaluating": self._evaluating(),
        }
        worst = max(phases, key=phases.__getitem__)
        return self._device(), node | {worst: phases[worst]}

    def _on_cpus(self, memory: int) -> tuple[Parts, Parts]:
        """Weights that are mapped from a file count as long as they are, since they do in a process's size."""
        processes, footprint, state = self._cluster.processes, self.footprint, self._state()
        rank = self._device() | state | {"saving": self._saving(memory) // processes}
        idle = {"runtime": self._libraries, "weights": state["weights"]}
        loading = idle | {"loading": footprint.base_files + self._gathered()}
        rank = max(rank, loading, key=_total)
        first = max(rank, idle | {"exporting": self._exporting()}, key=_total)
        return first, {"runtime": _NODE_PROCESSES, "ranks": _total(first) + (processes - 1) * _total(rank)}

    def _peaks(self, memory: int) -> tuple[Parts, Parts]:
        """A rank's and a node's. How a node saves depends on the memory that it has."""
        return (self._on_gpus if self._cluster.has_gpus else self._on_cpus)(memory)

    def enough_memory(self) -> int:
        """For a node: the default or more, with a margin, in whole GiB."""
        memory = self._cluster.default_memory
        while (wanted := _POD_MARGIN * _total(self._peaks(memory)[1])) > memory:
            memory = math.ceil(wanted / 2**30) << 30
        return memory

    def _sent(self) -> int:
        weights, cluster = self._weights, self._cluster
        across = self._gradients // self._sharers if cluster.world_size > self._sharers else 0
        if self._sharers == 1:
            return across
        gathered = self._itemsize * (
            2 * weights.whole.size - weights.root.size
        )  # the blocks again for the backward pass
        return self._passes * gathered + (1 if self._keeps_whole_gradients else self._passes) * self._gradients + across

    def estimate(self) -> Estimate:
        cluster, train, footprint = self._cluster, self._train, self.footprint
        memory = cluster.memory or self.enough_memory()
        is_here = cluster.launcher == "local" or (cluster.launcher == "auto" and not cluster.has_gpus)
        rank, node = self._peaks(host.memory_limit() if is_here and not cluster.memory else memory)
        return Estimate(
            fits=_total(rank) <= (cluster.gpu_memory or math.inf) and _total(node) <= (cluster.memory or math.inf),
            gpu_bytes=_total(rank),
            host_bytes=_total(node),
            sent_bytes=self._sent(),
            gpu_parts={name: size for name, size in rank.items() if size},
            host_parts={name: size for name, size in node.items() if size},
            gpu_memory=cluster.gpu_memory,
            node_memory=memory,
            parameters=self._weights.whole.size,
            trainable_parameters=self._weights.whole.trained,
            accelerator=cluster.accelerator,
            precision=self._precision,
            ranks=cluster.world_size,
            micro_batch=self._micro_batch,
            global_batch=train.global_batch(cluster.world_size),
            download_bytes=footprint.base_files,
            checkpoint_bytes=(1 + self._moments) * self._gradients,
            checkpoints_kept=train.keep_checkpoints + 1,  # the next is written before the oldest goes
            export_bytes=footprint.export_files,
            notes=footprint.notes,
        )
