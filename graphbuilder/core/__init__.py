"""The plain data that every other package shares: specs, signatures, meshes, weights and options."""
