"""`python -m benchmarks [ROW...]` measures the rows, and writes them to benchmarks/results.json."""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks import small_images

ROWS = {"shard-small": small_images.shard_small, "load-small": small_images.load_small}

if unknown := set(sys.argv[1:]) - set(ROWS):
    sys.exit(f"There is no row {', '.join(unknown)}. Choose from {', '.join(ROWS)}.")
if not small_images.SOURCE.exists():
    sys.exit("Install Debian's dataset-fashion-mnist, or name a folder with its IDX files in FASHION_MNIST.")
results = []
for name in sys.argv[1:] or ROWS:
    with tempfile.TemporaryDirectory() as scratch:
        results.append(ROWS[name](Path(scratch)))
Path(__file__).with_name("results.json").write_text(json.dumps(results, indent=2) + "\n")
