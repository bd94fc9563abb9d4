"""Prints docs/settings.md."""

import json
from typing import Literal, get_args, get_origin

from trainlane.settings.schema import Entry, Settings

_INTRODUCTION = """\
# Settings

<!-- Generated from src/trainlane/settings/sections by `make docs`. -->

A recipe is a YAML file with these sections; `trainlane recipes NAME` prints one to start from.
Later layers win: defaults, the recipe, the run form, overrides.

```sh
trainlane run quickstart train.epochs=2 cluster.env.NCCL_DEBUG=INFO 'cluster.labels={team: vision}'
```

- An unknown key is refused, and so is one that does not apply to the task.
- `key=` with no value restores the default.
- Overriding `data.source` drops what the recipe says of its own source: `sha256`, `mirrors`, `format`, `classes`,
  `class_map`, `image_field` and `label_field`. Likewise `train.epochs` drops its `max_steps`, and `model.name` its
  `revision`, and its `weights` where the new model has its own. With a recipe of your own, a warning names them.
- The limits are 4,194,304 samples in one step, 1,024 `train.workers`, a `data.image_size` of 8,192, a
  `data.max_seq_length` of 16,777,216, a `lora.rank` of 16,384, and 2,097,152 synthetic samples. One machine runs up to
  256 processes, and needs 300 MB for each node and each process.
- A recipe or an override may have 1 MiB, 100,000 values and a depth of 32, also once its YAML aliases are expanded.
  Aliases may make an override 20 times as long.
- Sizes take units: `500MB`, `1Gi`.
- A relative path is looked for in the working folder, beside the recipe, and in the workspace.
- A setting marked *fixed* cannot change when a run is [continued](resume.md).
- *was* gives its flags and variables in the [drop-in commands](migrating.md).
"""


def _row(entry: Entry) -> str:
    field = entry.field
    shown = field.default if isinstance(field.default, str) else json.dumps(field.default)
    default = "" if field.default in (None, "", [], {}) else f"`{shown}`"
    text = field.description or ""
    if get_origin(field.annotation) is Literal:
        text += f" One of {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."
    marks = [*(["fixed"] if not entry.free else []), *([f"{entry.only} only"] if entry.only else [])]
    if entry.old:
        marks.append(f"was {', '.join(f'`{name}`' for name in entry.old)}")
    if marks:
        text += f" *({'; '.join(marks)})*"
    return f"| `{entry.key}` | {default} | {text} |"


def page() -> str:
    lines, section = [_INTRODUCTION.rstrip()], ""
    for entry in Settings().entries():
        if section != (section := entry.key.partition(".")[0]):
            lines.append(f"\n## {section}\n\n| Key | Default | Meaning |\n|---|---|---|")
        lines.append(_row(entry))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
