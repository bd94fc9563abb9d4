"""Labelled images: the formats they come in, and how they are stored in shards."""
