"""Each step of the pipeline as a plain function. Steps hand each other small JSON pointers."""
