"""Turns whatever a user names into a neutral description with its weights. One short file per family."""

from graphbuilder.models.sources import checkpoint_folder, open_source, reopen

__all__ = ["checkpoint_folder", "open_source", "reopen"]
