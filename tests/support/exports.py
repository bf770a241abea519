"""Tiny random diffusion models from diffusers, and a vision transformer, as torch exports them."""

import functools
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort


@dataclass(frozen=True)
class Exported:
    """`inputs(**sizes)` makes its inputs, and `axes` says which of their axes are free."""

    module: object
    inputs: object
    axes: dict

    def save(self, path, *, free=True, sizes=None, **options):
        import torch

        example, options = self.inputs(**sizes or {}), {"dynamo": True, "opset_version": 23} | options
        if not options["dynamo"]:
            options |= {"opset_version": 17, "dynamic_axes": self.axes}
        elif free:
            options["dynamic_shapes"] = (tuple(self.axes.get(name) for name in example),)
        given = tuple(map(torch.from_numpy, example.values()))
        names = {"input_names": list(example), "output_names": ["out"]}
        torch.onnx.export(self.module.eval(), given, path, verbose=False, **names, **options)
        return path


def in_plain_session(path, inputs):
    session = ort.InferenceSession(path)
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


def _by_position(model, names, **fixed):
    import torch

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            given = dict(zip(names, inputs, strict=True))
            if "text_embeds" in given:
                given["added_cond_kwargs"] = {key: given.pop(key) for key in ("text_embeds", "time_ids")}
            return self.model(**given, **fixed, return_dict=False)[0]

    return Positional()


def _normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def _seeded(make):
    @functools.wraps(make)
    def seeded(**config):
        import torch

        torch.manual_seed(0)
        return make(**config)

    return seeded


@_seeded
def wan(**config):
    from diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": 4, "attention_head_dim": 24, "ffn_dim": 192, "num_layers": 2}
    model = WanTransformer3DModel(
        in_channels=4, out_channels=4, text_dim=16, freq_dim=32, rope_max_seq_len=128, **sizes | config
    )

    def inputs(batch=2, frames=3, height=16, width=12, text=7):
        return {
            "hidden_states": _normal(batch, 4, frames, height, width),
            "timestep": np.linspace(100, 900, batch, dtype=np.float32),
            "encoder_hidden_states": _normal(batch, text, 16),
        }

    axes = {
        "hidden_states": {0: "batch", 2: "frames", 3: "height", 4: "width"},
        "timestep": {0: "batch"},
        "encoder_hidden_states": {0: "batch", 1: "text"},
    }
    return Exported(_by_position(model, list(inputs())), inputs, axes)


@_seeded
def flux(**config):
    from diffusers import FluxTransformer2DModel

    sizes = {"num_attention_heads": 4, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)}
    sizes |= {"num_layers": 1, "num_single_layers": 1}
    model = FluxTransformer2DModel(
        in_channels=8, joint_attention_dim=24, pooled_projection_dim=12, **sizes | config
    )

    def inputs(batch=2, tokens=96, text=7):
        rows, columns = np.divmod(np.arange(tokens), 8)
        return {
            "hidden_states": _normal(batch, tokens, 8),
            "encoder_hidden_states": _normal(batch, text, 24),
            "pooled_projections": _normal(batch, 12),
            "timestep": np.linspace(0.1, 0.9, batch, dtype=np.float32),
            "img_ids": np.stack([rows * 0, rows, columns], 1).astype(np.float32),
            "txt_ids": np.zeros((text, 3), np.float32),
        }

    axes = {name: {0: "batch"} for name in ("pooled_projections", "timestep")}
    axes |= {"hidden_states": {0: "batch", 1: "tokens"}, "encoder_hidden_states": {0: "batch", 1: "text"}}
    axes |= {"img_ids": {0: "tokens"}, "txt_ids": {0: "text"}}
    return Exported(_by_position(model, list(inputs())), inputs, axes)


@_seeded
def sdxl(**config):
    from diffusers import UNet2DConditionModel

    sizes = {
        "block_out_channels": (32, 64),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "attention_head_dim": (2, 4),
        "norm_num_groups": 8,
    }
    model = UNet2DConditionModel(
        cross_attention_dim=24,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + 12,
        **sizes | config,
    )

    def inputs(batch=2, height=16, width=12, text=7):
        return {
            "sample": _normal(batch, 4, height, width),
            "timestep": np.linspace(100, 900, batch, dtype=np.float32),
            "encoder_hidden_states": _normal(batch, text, 24),
            "text_embeds": _normal(batch, 12),
            "time_ids": np.tile(np.float32([64, 64, 0, 0, 64, 64]), (batch, 1)),
        }

    axes = {name: {0: "batch"} for name in ("timestep", "text_embeds", "time_ids")}
    axes |= {
        "sample": {0: "batch", 2: "height", 3: "width"},
        "encoder_hidden_states": {0: "batch", 1: "text"},
    }
    return Exported(_by_position(model, list(inputs())), inputs, axes)


@_seeded
def vit(pretrained=None):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 48, "num_attention_heads": 4, "intermediate_size": 96, "num_hidden_layers": 2}
    model = (
        ViTForImageClassification.from_pretrained(pretrained)
        if pretrained
        else ViTForImageClassification(ViTConfig(image_size=40, patch_size=8, initializer_range=0.2, **sizes))
    )
    side = model.config.image_size
    return Exported(
        _by_position(model, ["pixel_values"]),
        lambda batch=2: {"pixel_values": _normal(batch, 3, side, side)},
        {"pixel_values": {0: "batch"}},
    )


def stable_diffusion_pipeline():
    import diffusers
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    words = ["<|startoftext|>", "<|endoftext|>", "a</w>", "c", "a", "t</w>"]
    text = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
    narrow = {"block_out_channels": (16,), "norm_num_groups": 4, "layers_per_block": 1}
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**narrow),
        text_encoder=CLIPTextModel(
            CLIPTextConfig(vocab_size=len(words), bos_token_id=0, eos_token_id=1, **text)
        ),
        tokenizer=CLIPTokenizer({word: index for index, word in enumerate(words)}, [], model_max_length=9),
        unet=diffusers.UNet2DConditionModel(
            sample_size=16, cross_attention_dim=16, mid_block_type=None, **blocks, **narrow
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
