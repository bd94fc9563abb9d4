import sys
from pathlib import Path

from trainlane import host
from trainlane.errors import explain
from trainlane.node.supervisor import Supervisor, current_attempt
from trainlane.workspace import AttemptFolder

if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        print("usage: python -m trainlane.node ATTEMPT_FOLDER\nLaunchers start this on each node of a job.")
        sys.exit(0 if "--help" in sys.argv else 2)
    try:
        with host.interruptible():
            attempt = current_attempt(AttemptFolder(Path(sys.argv[1])))
        sys.exit(Supervisor(attempt).run())
    except Exception as error:
        if not (known := explain(error)):
            raise
        print(f"{known} [{known.code}]" if known.code else known, file=sys.stderr)
        sys.exit(known.exit_code)
