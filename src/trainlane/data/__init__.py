"""From a source to shards, and from shards to a rank's samples. Nothing here imports torch."""
