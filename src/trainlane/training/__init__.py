"""What each rank runs under torchrun: the one loop, its loader, callbacks and trackers."""
