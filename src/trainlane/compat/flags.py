"""The command line of the image training script."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from trainlane.compat.translate import KEYS
from trainlane.errors import InputError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(arguments: Sequence[str]) -> dict[str, str]:
    """The flags that were given, under their own names."""
    parser = Parser(
        prog="python -m trainlane.compat.resnet",
        description="Trains ResNet-50 at 224 px. Start it with torchrun. Each flag stands for the setting beside it.",
        argument_default=argparse.SUPPRESS,
    )
    for flag in (old for old in KEYS if old.startswith("--")):
        parser.add_argument(flag, metavar="VALUE", help=KEYS[flag])
    parser.add_argument("--use_syn", nargs="?", const="true", metavar="VALUE", help="data.source=synthetic")
    parser.add_argument("--output_dir", metavar="FOLDER", help="for the weights and the workspace; all nodes share it")
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)  # from torch.distributed.launch
    return {f"--{name}": value for name, value in vars(parser.parse_args(arguments)).items()}
