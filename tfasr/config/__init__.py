"""Validated settings, for recipes and for the parts of a model."""
