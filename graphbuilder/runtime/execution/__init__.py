"""Executes one rank's graph: devices, onnxruntime sessions, and the collectives between them."""
