"""A seeded campaign of faults against the real command. `python -m benchmarks.faults` runs it."""
