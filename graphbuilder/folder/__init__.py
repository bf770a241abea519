"""The build folder: its manifest, older formats, and safe reading and writing."""
