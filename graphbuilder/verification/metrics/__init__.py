"""How far a graph's results are from the expected ones, and how far rounding can take them."""
