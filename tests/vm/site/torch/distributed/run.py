"""A fake for torchrun, which would take the guest minutes to import. It says that it runs, and ends when told to."""

import os
import time
from pathlib import Path

signals = Path(os.environ["SIGNALS"])
(signals / f"started-{os.environ['PET_NODE_RANK']}").touch()
while not (signals / "end").exists():
    time.sleep(0.1)
