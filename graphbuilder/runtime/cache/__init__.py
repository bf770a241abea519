"""KV caches: a class for each kind, the batch that holds them, and the memory that all batches share."""
