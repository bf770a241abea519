"""Random checkpoints with real models' layer shapes."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig


def write_random_llama(folder: Path, **config: int) -> Path:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig(**config), dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="1GB")
    return folder
