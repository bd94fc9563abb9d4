"""The keeper: `python -m trainlane.launch.slurm JOB_FOLDER BATCH_SCRIPT`. The batch script starts it."""

import sys
from pathlib import Path

from trainlane.launch.slurm.batch import BatchJob
from trainlane.launch.slurm.keeper import keep

if __name__ == "__main__":
    keep(BatchJob(Path(sys.argv[1])), Path(sys.argv[2]))
