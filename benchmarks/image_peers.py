"""ImageFolder, webdataset and litdata, each tried in several settings and then run at its best."""

import functools
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import litdata
import torch
import webdataset
from litdata.streaming import Cache
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, transforms
from torchvision.transforms import v2

from benchmarks.compare import Work, compare, rate
from benchmarks.image_work import forked
from benchmarks.photo_set import class_folders
from trainlane import host


@dataclass(frozen=True)
class Pipeline:
    each: Callable[[bytes], Tensor]
    batch: Callable[[Tensor], Tensor] = lambda images: images


USUAL = "Pillow"


def pipelines(
    augment: Callable[[Any], list[Any]], decode: Callable[[bytes], Tensor], mean: list[float], std: list[float]
) -> dict[str, Pipeline]:
    """The way of most scripts, and two that keep uint8 until the batch is made. `augment` gets a transforms module."""
    shift, scale = (255 * torch.tensor(values).view(-1, 1, 1) for values in (mean, std))

    def normalise(images: Tensor) -> Tensor:
        return images.float().sub_(shift).div_(scale)

    def pillow(content: bytes) -> Image.Image:
        return Image.open(io.BytesIO(content))  # the default loader would convert grey to RGB

    usual = [pillow, *augment(transforms), transforms.ToTensor(), transforms.Normalize(mean, std)]
    return {
        USUAL: Pipeline(transforms.Compose(usual)),
        "Pillow, uint8": Pipeline(transforms.Compose([*usual[:-2], transforms.PILToTensor()]), normalise),
        "tensors, uint8": Pipeline(transforms.Compose([decode, *augment(v2)]), normalise),
    }


class Peers:
    """The same samples in each library's own form."""

    def __init__(self, scratch: Path, samples: list[tuple[bytes, int]], extension: str, batch: int) -> None:
        self._extension, self._batch, self._count = extension, batch, len(samples)
        self._folder = datasets.ImageFolder(
            class_folders(scratch / "folder", samples, extension), loader=lambda path: Path(path).read_bytes()
        )
        per_file = -(-len(samples) // (4 * host.cpu_count()))
        self._chunks = str(scratch / "litdata")
        chunks = Cache(self._chunks, chunk_size=per_file)
        with webdataset.ShardWriter(f"{scratch}/%03d.tar", per_file, verbose=0, encoder=False, mtime=0) as tars:
            for number, (content, label) in enumerate(samples):
                tars.write({"__key__": str(number), extension: content, "cls": b"%d" % label})
                chunks[number] = (content, label)
        chunks.done()
        chunks.merge()
        self._tars = sorted(map(str, scratch.glob("*.tar")))

    def image_folder(self, each: Callable[[bytes], Tensor], workers: int, rank: int, size: int) -> Any:
        self._folder.transform = each
        sampler = DistributedSampler(self._folder, size, rank)
        return DataLoader(self._folder, self._batch, sampler=sampler, num_workers=workers)

    def webdataset(self, each: Callable[[bytes], Tensor], workers: int, rank: int, size: int) -> Any:
        samples = webdataset.WebDataset(self._tars[rank::size], shardshuffle=100).shuffle(1000)
        pairs = samples.map(lambda sample: (each(sample[self._extension]), int(sample["cls"])))
        return DataLoader(pairs, self._batch, num_workers=workers)

    def litdata(self, each: Callable[[bytes], Tensor], workers: int, rank: int, size: int) -> Any:
        samples = litdata.StreamingDataset(
            self._chunks, shuffle=True, drop_last=False, transform=lambda pair: (each(pair[0]), pair[1])
        )
        samples.distributed_env = type(samples.distributed_env)(size, rank, 1)
        return litdata.StreamingDataLoader(samples, batch_size=self._batch, num_workers=workers)

    def _epoch(self, library: Callable[..., Any], pipeline: Pipeline, workers: int) -> int:
        def share(rank: int, size: int) -> int:
            return sum(len(pipeline.batch(images)) for images, _ in library(pipeline.each, workers, rank, size))

        count = sum(forked(share, processes=1 if workers else 0))
        assert count == self._count, f"{library.__name__} gave {count} of {self._count} samples"
        return count

    def compare(self, name: str, ours: Work, ways: dict[str, Pipeline]) -> dict[str, Any]:
        """The row against the best, and under `also` the one against the best with the usual transforms."""
        best, usual = {}, []
        libraries = {"ImageFolder": self.image_folder, "webdataset": self.webdataset, "litdata": self.litdata}
        for title, library in libraries.items():
            tried = {way: functools.partial(self._epoch, library, ways[way], 0) for way in ways}
            rates = {way: rate(work) for way, work in tried.items()}
            way = max(rates, key=rates.__getitem__)
            in_workers = f"{way}, workers"  # of one process, where the others have a process on each core
            tried[in_workers] = functools.partial(self._epoch, library, ways[way], host.cpu_count())
            rates[in_workers] = rate(tried[in_workers])
            print(f"{name:12} trying {title}: " + "; ".join(f"{way} {value:,.0f}/s" for way, value in rates.items()))
            way = max(rates, key=rates.__getitem__)
            best[f"{title} ({way})"] = tried[way]
            usual.append((rates[USUAL], f"{title} ({USUAL})", tried[USUAL]))
        ours()  # its files are now as warm as theirs
        _, title, work = max(usual)
        return compare(name, ours, best) | {"also": [compare(name, ours, {title: work})]}
