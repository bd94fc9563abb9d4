"""What a run would need of memory, network and disk, and which other settings would suit its GPUs better."""
