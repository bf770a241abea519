"""Random checkpoints with real models' layer shapes."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def write_random_llama(folder: Path, model_type: str = "llama", **config: int) -> Path:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **config), dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="1GB")
    return folder
