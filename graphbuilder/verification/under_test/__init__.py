"""The graphs that checks run: our builds, other tools' graphs, and original ONNX files."""
