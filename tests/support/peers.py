"""Other tools' exports of a checkpoint."""

import subprocess
import sys


def genai_command(checkpoint, folder, precision, *extra, provider=None):
    """Its builder makes fp16 only for a GPU, and that graph runs on a CPU too."""
    provider = provider or ("cuda" if precision == "fp16" else "cpu")
    options = [
        "-i",
        checkpoint,
        "-o",
        folder,
        "-p",
        precision,
        "-e",
        provider,
        "-c",
        folder.with_name("genai-cache"),
    ]
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    return list(map(str, [*builder, *options, "--extra_options", "hf_token=false", *extra]))


def genai_build(checkpoint, folder, precision, *extra, provider=None):
    command = genai_command(checkpoint, folder, precision, *extra, provider=provider)
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return folder


def quantize_dynamically(folder, output):
    import logging

    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)
    output.mkdir()
    options = {"op_types_to_quantize": ["MatMul", "Gather"], "extra_options": {"DefaultTensorType": 1}}
    quantize_dynamic(folder / "model.onnx", output / "model.onnx", **options)
    logging.disable(logging.NOTSET)
    return output


def torch_export(model, folder, *, embeddings=False):
    """By torch.onnx.export, with no cache.

    It takes token_type_ids and num_logits_to_keep, as some exports do.
    """
    import torch

    class Exported(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, first, mask, positions, types, keep):
            # As a ready 4-axis mask, which transformers passes through, and the tracer can follow.
            order = torch.arange(mask.shape[1])
            visible = (order[:, None] >= order) & (mask[:, None, None] + types[:, None, None] > 0)
            given = {"inputs_embeds" if embeddings else "input_ids": first, "position_ids": positions}
            logits = self.model(**given, attention_mask=(visible.float() - 1) * 1e30, use_cache=False).logits
            return logits[:, -keep:]

    ids = torch.ones((2, 5), dtype=torch.int64)
    first = model.get_input_embeddings()(ids).detach() if embeddings else ids
    names = [
        "inputs_embeds" if embeddings else "input_ids",
        "attention_mask",
        "position_ids",
        "token_type_ids",
    ]
    folder.mkdir()
    torch.onnx.export(
        Exported().eval(),
        (first, ids.clone(), ids.cumsum(1) - 1, ids * 0, torch.tensor(5)),
        folder / "model.onnx",
        input_names=[*names, "num_logits_to_keep"],
        output_names=["logits"],
        dynamic_axes={name: {0: "batch", 1: "seq"} for name in (*names, "logits")},
        dynamo=False,
    )
    return folder
