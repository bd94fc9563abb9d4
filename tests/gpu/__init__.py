"""The real loop on a GPU, or at toy size on the CPU. `make test-gpu` runs these; see docs/testing.md."""
