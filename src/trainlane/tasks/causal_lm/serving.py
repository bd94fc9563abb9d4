"""How vLLM takes a language model. None of it needs torch."""

import json
from pathlib import Path

from trainlane.tasks.spec import Served

MERGED = "merged"

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM takes as a maximum
_MERGE = "Merge it with peft, or train it with lora.merge=true"


def served(folder: Path) -> Served:
    card = json.loads((folder / "trainlane.json").read_bytes())
    arguments = ["--trust-remote-code"] if card["trust_remote_code"] else []
    if (folder / MERGED).is_dir() or card["method"] == "full":
        return Served("vLLM", "" if card["method"] == "full" else MERGED, arguments=arguments)
    config = json.loads((folder / "adapter_config.json").read_bytes())
    highest = max([config["r"], *(config.get("rank_pattern") or {}).values()])
    rank = next((rank for rank in _RANKS if rank >= highest), 0)
    obstacle = ""
    if any(map(config.get, ("trainable_token_indices", "modules_to_save", "use_dora"))):
        obstacle = f"the adapter also trains embeddings or other weights, and vLLM takes only plain LoRA. {_MERGE}"
    elif not rank:
        obstacle = f"the adapter's rank is {highest}, and vLLM takes up to {_RANKS[-1]}. {_MERGE}"
    return Served(
        "peft",
        is_adapter=True,
        arguments=[*arguments, f"--max-lora-rank={rank}"],
        obstacle=obstacle,
        caveat="it was evaluated on a 4-bit base, and is served on the whole one" if card["method"] == "qlora" else "",
    )
