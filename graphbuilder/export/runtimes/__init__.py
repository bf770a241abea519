"""The graphs and side files that other runtimes need."""
