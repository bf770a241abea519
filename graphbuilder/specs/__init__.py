"""The records that describe layers and whole models."""
