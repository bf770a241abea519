"""Reads configs, specs and weights, in whatever spelling they come. It never runs code from them."""
