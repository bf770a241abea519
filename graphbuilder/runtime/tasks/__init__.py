"""What a model does with its inputs, for each task that a build can state."""
