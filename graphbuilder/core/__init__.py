"""What the compiler, the runtime and the verifier all speak of: types, meshes, targets and signatures."""
