"""Checks and converts what callers pass to a model."""
