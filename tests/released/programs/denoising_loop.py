"""A Flux pipeline from diffusers whose transformer runs on four ranks.

Its weights here are tiny and random.
"""

import tempfile
from pathlib import Path

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel

import graphbuilder as gb

torch.manual_seed(0)
transformer = FluxTransformer2DModel(
    in_channels=16,
    num_layers=1,
    num_single_layers=1,
    num_attention_heads=4,
    attention_head_dim=16,
    axes_dims_rope=(4, 6, 6),
    joint_attention_dim=24,
    pooled_projection_dim=12,
).eval()
without = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
pipeline = FluxPipeline(scheduler=FlowMatchEulerDiscreteScheduler(), transformer=transformer, **without)
pipeline.set_progress_bar_config(disable=True)
prompt = {"prompt_embeds": torch.randn(1, 7, 24), "pooled_prompt_embeds": torch.randn(1, 12)}


def denoise():
    generator = torch.Generator().manual_seed(1)
    options = {"height": 176, "width": 144, "num_inference_steps": 8, "output_type": "latent"}
    return pipeline(**prompt, **options, generator=generator).images


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if torch.is_tensor(value)}


# diffusers' own run gives the latents to compare with, and shows what the transformer takes.
calls = []
hook = transformer.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
theirs = denoise()
hook.remove()

with tempfile.TemporaryDirectory() as scratch:
    exported = Path(scratch, "transformer.onnx")
    options = {"output_names": ["noise"], "dynamo": True, "opset_version": 23, "verbose": False}
    torch.onnx.export(transformer, (), exported, kwargs=tensors_of(calls[0]), **options)

    with gb.load(gb.build(exported, Path(scratch, "out"), ring=2, ulysses=2)) as model:

        def forward(**arguments):
            arrays = {name: value.numpy() for name, value in tensors_of(arguments).items()}
            return (torch.from_numpy(model.run(arrays)["noise"]),)

        transformer.forward = forward
        ours = denoise()
        assert all(model.bytes_sent.values())

error = ((ours - theirs).abs().max() / theirs.abs().max()).item()
print(f"latents {list(ours.shape)} after 8 steps: relative error {error:.1e}")
assert error < 1e-4
