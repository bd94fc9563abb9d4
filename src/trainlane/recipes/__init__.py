"""Shipped recipes, and the samples that they train on. A recipe's first line describes it."""
