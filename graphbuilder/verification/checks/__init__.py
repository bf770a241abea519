"""The checks. Each says when it applies, runs, and judges."""
