"""What a run left in its folder, as a page and as tables."""
