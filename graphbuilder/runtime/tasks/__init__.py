"""What users ask of a whole model, with a file for each task."""
