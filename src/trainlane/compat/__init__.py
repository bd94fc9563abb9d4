"""Drop-in commands for earlier scripts. They translate flags, variables and manifests to settings."""
