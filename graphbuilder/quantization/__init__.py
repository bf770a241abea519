"""Which weights are quantized, and how their numbers are rounded."""
