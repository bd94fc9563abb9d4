"""Per-sample predictions, the metrics that follow from them, and comparisons of two models. None of it needs torch."""
