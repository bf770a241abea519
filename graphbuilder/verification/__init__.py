"""Checks that a graph computes what its source says."""
