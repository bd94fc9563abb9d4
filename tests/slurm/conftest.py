import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def bed():
    if "TRAINLANE_SLURM_BED" not in os.environ:
        pytest.exit("These tests need the test bed. Run them with tests/slurm/run.sh.")
    return Path(os.environ["TRAINLANE_SLURM_BED"])
