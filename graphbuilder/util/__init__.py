"""Plumbing that knows nothing of models: errors, records, progress bars and the host's cores."""
