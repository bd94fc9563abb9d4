"""Reads text, compressed files, CSV, JSON, Parquet and Arrow, for every modality."""
