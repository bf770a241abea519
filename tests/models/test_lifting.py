"""One attention layer, lifted out of a checkpoint in anyone's naming."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import graphbuilder as gb
from tests.support import tiny

HIDDEN, HEADS, SIZE = 24, 3, 8


def stacked(*parts):
    return np.concatenate(parts)


def per_head(*parts):
    return np.concatenate([part[head * SIZE :][:SIZE] for head in range(HEADS) for part in parts])


# The number of KV heads, the context's width, and each module of the checkpoint from q, k, v and o.
NAMINGS = {
    "transformers": (3, None, lambda q, k, v, o: {"q_proj": q, "k_proj": k, "v_proj": v, "out_proj": o}),
    "diffusers": (3, 10, lambda q, k, v, o: {"to_q": q, "to_k": k, "to_v": v, "to_out.0": o}),
    "open-sora": (3, None, lambda q, k, v, o: {"qkv": stacked(q, k, v), "proj": o}),
    "open-sora cross": (3, 10, lambda q, k, v, o: {"q_linear": q, "kv_linear": stacked(k, v), "proj": o}),
    "chatglm": (1, None, lambda q, k, v, o: {"query_key_value": stacked(q, k, v), "dense": o}),
    "bigcode": (1, None, lambda q, k, v, o: {"c_attn": stacked(q, k, v), "c_proj": o}),
    "bigcode per head": (3, None, lambda q, k, v, o: {"c_attn": per_head(q, k, v), "c_proj": o}),
    "bigcode cross": (3, 24, lambda q, k, v, o: {"q_attn": q, "c_attn": per_head(k, v), "c_proj": o}),
    "bigcode multi-query cross": (
        1,
        10,
        lambda q, k, v, o: {"q_attn": q, "c_attn": stacked(k, v), "c_proj": o},
    ),
    "gpt2": (3, None, lambda q, k, v, o: {"c_attn": stacked(q, k, v).T, "c_proj": o.T}),
}


@pytest.mark.parametrize("naming", NAMINGS)
def test_matches_torch(tmp_path, naming):
    kv_heads, context_size, rename = NAMINGS[naming]
    torch.manual_seed(0)
    memory = (context_size or HIDDEN, kv_heads * SIZE)
    linears = [
        torch.nn.Linear(*shape).requires_grad_(False)
        for shape in ((HIDDEN, HIDDEN), memory, memory, (HIDDEN, HIDDEN))
    ]
    weights = {"blocks.10.attn.q_proj.weight": np.zeros((2, 2), np.float32)}
    for part in ("weight", "bias"):
        named = rename(*(getattr(linear, part).mul_(3).numpy() for linear in linears))
        weights |= {
            f"blocks.1.attn.{name}.{part}": np.ascontiguousarray(values) for name, values in named.items()
        }
    save_file(weights, tmp_path / "layer.safetensors")

    x, context = torch.randn(2, 5, HIDDEN), torch.randn(2, 7, memory[0])
    inputs = (x, *[context if context_size else x] * 2)
    q, k, v = (f(y).unflatten(2, (-1, SIZE)).transpose(1, 2) for f, y in zip(linears, inputs, strict=False))
    attended = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=not context_size, enable_gqa=True
    )
    spec = gb.AttentionSpec(
        hidden_size=HIDDEN,
        heads=HEADS,
        kv_heads=kv_heads,
        context_size=context_size,
        qkv_bias=True,
        out_bias=True,
    )
    build = gb.build(
        spec, tmp_path / "build", weights=tmp_path / "layer.safetensors", prefix="blocks.1.attn", tp=2
    )
    with gb.load(build) as model:
        y = model.start(context=context.numpy() if context_size else None).feed(x.numpy())
    assert tiny.relative_error(y, linears[3](attended.transpose(1, 2).flatten(2)).numpy()) < 1e-5


@pytest.mark.parametrize(
    ("prefix", "fields", "message"),
    [
        (None, {}, "try --prefix model.layers.0.self_attn"),
        ("model.layers.9.self_attn", {}, "no attention layer under"),
        ("model.layers.1.self_attn", {"qkv_bias": False}, r"does not use these weights: .*k_proj\.bias"),
        ("model.layers.1.self_attn", {"qk_norm": True}, r"q_norm\.weight' is missing"),
        ("model.layers.1.self_attn", {"kv_heads": 3}, "has shape"),
    ],
)
def test_a_layer_that_does_not_fit_the_spec_is_refused(checkpoint, tmp_path, prefix, fields, message):
    spec = gb.AttentionSpec(hidden_size=72, heads=6, kv_heads=2, head_dim=16, qkv_bias=True, out_bias=True)
    with pytest.raises(gb.Error, match=message):
        gb.build(spec.replace(**fields), tmp_path, weights=checkpoint("llama")[0], prefix=prefix)


def test_a_layer_of_a_vision_tower_can_be_lifted(tmp_path):
    prefix = "vision_model.encoder.layers.0.self_attn"
    np.savez(tmp_path / "clip.npz", **{f"{prefix}.{name}_proj.weight": np.eye(8) for name in "qkvo"})
    spec = gb.AttentionSpec(hidden_size=8, heads=2, causal=False)
    with gb.load(gb.build(spec, tmp_path / "out", weights=tmp_path / "clip.npz", prefix=prefix)) as model:
        assert np.allclose(model.start().feed(np.ones((1, 3, 8))), 1)
