"""Builds each rank's graph and streams it to a build folder."""
