import json
import os
from pathlib import Path

import pytest

from tests.slurm.runs import slurm


@pytest.fixture(autouse=True)
def bed(tmp_path):
    if "TRAINLANE_SLURM_BED" not in os.environ:
        pytest.exit("These tests need the test bed. Run them with tests/slurm/run.sh.")
    yield Path(os.environ["TRAINLANE_SLURM_BED"])
    for submission in tmp_path.rglob("submission.json"):  # of a test that failed
        slurm("scancel", "--name", json.loads(submission.read_text())["name"])
