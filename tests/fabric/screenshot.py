"""Writes the README's picture of a report, from a real run."""

import sys
import tempfile
from pathlib import Path

from PIL import Image

from tests.fabric import browser, hosts
from trainlane.workspace import Workspace

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        options = ["train.eval_steps=47", "train.eval_epochs=0", "monitor.interval=1"]
        run = hosts.pipeline(Workspace.at(folder), *options, name="quickstart-two-hosts", evaluated=True)
        picture = Path(folder, "report.png")
        assert not browser.render(run.report, picture, size=(1200, 1104))
        Image.open(picture).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(sys.argv[1], optimize=True)
