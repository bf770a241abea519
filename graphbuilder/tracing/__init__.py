"""The graph under construction: its tensors, its nodes, and how it is saved."""
