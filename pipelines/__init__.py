"""The pipeline, its compiled form, and running that on this machine."""

from pathlib import Path

COMPILED = Path(__file__).resolve().parent / "train.yaml"
