"""What a build learns from running the model on a text."""
