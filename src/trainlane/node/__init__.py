"""The command that every launcher starts on each node: `python -m trainlane.node ATTEMPT_FOLDER`."""
