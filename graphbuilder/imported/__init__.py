"""Anyone's ONNX file as a source: read it, find its attention, and split it over a mesh.

`reading` gives an `ImportedGraph` whose shapes are formulas of its inputs' sizes. `tensor_parallel` rewrites
that for one rank's heads and channels, and `sequence_parallel` emits it for one rank's tokens. Both follow an
axis from node to node by the rules in `axes`.
"""
