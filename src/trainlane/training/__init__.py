"""What each rank runs under torchrun: the one loop, its loader, checkpoints and evaluation."""
