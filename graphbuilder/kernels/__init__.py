"""Our CPU kernels: their C sources, compiling them, and swapping them into a graph as it is loaded."""
