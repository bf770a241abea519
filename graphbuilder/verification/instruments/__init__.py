"""What the checks feed a graph, and the rewrites with which they look inside it."""
