"""The vocabulary that every other package shares: tensors, graphs, specs, meshes, manifests."""
