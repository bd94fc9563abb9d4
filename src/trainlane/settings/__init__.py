"""The settings of a run: their schema, and how recipes and overrides become them."""

from trainlane.settings.load import dump, load, shipped_recipes
from trainlane.settings.schema import Settings

__all__ = ["Settings", "dump", "load", "shipped_recipes"]
