"""The `trainlane` command."""
