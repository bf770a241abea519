"""`State.feed` for each kind of graph: it takes a caller's rows, and runs them in chunks."""
