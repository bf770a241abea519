"""Reads llama.cpp's GGUF files: their tensors, and the config and tokenizer that their metadata holds."""
