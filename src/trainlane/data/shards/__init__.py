"""WebDataset tar shards with an index and a manifest. docs/architecture.md describes the format."""
