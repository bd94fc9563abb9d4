"""Brings a source onto the workspace, once, and tells by a digest whether its content has changed."""

from trainlane.data.sources.resolve import SYNTHETIC, Source, fetch, is_remote, local_path, settle_path, tell

__all__ = ["SYNTHETIC", "Source", "fetch", "is_remote", "local_path", "settle_path", "tell"]
