"""Reads stored weights back, with no code of the quantizer's, and compares them with the source's."""
