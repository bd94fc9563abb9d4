"""The flags, variables and manifests of older scripts, translated to settings."""
