"""Hands a published model over: to registries, and to KServe."""
