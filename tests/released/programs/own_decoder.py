"""SmolLM2, written by hand with an attention of its own, run on six ranks, and verified."""

import tempfile

import torch
from transformers import AutoModelForCausalLM

import graphbuilder as gb
from graphbuilder import layers, ops

checkpoint = gb.read_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
config = checkpoint.config
HIDDEN, VOCAB, HEADS = config["hidden_size"], config["vocab_size"], config["num_attention_heads"]
SPEC = gb.AttentionSpec(hidden_size=HIDDEN, heads=HEADS, kv_heads=config["num_key_value_heads"])
MLP = gb.MLPSpec(hidden_size=HIDDEN, inner_size=config["intermediate_size"])
ROTARY, SIZE = gb.RotarySpec(theta=config["rope_theta"]), SPEC.head_dim


def attention(weights, x, tokens):
    """Grouped-query attention from matmuls and a softmax, over this rank's share of the heads."""
    mine = layers.HeadPlan.for_rank(SPEC, gb.current_mesh()).projected

    def channels(heads):
        return range(heads.start * SIZE, heads.stop * SIZE)

    def project(name, all_heads, heads):
        linear = layers.Linear(weights.scope(name), HIDDEN, all_heads * SIZE, rows=channels(heads))
        return ops.split_heads(linear(x), len(heads))

    positions, table = tokens.positions(), ops.rotary_table(SIZE, ROTARY)
    q = ops.rotary(project("q_proj", HEADS, mine.query), positions, table)
    k = ops.rotary(project("k_proj", SPEC.kv_heads, mine.kv), positions, table)
    cache = ops.KVCache(tokens.step, len(mine.kv), SIZE, first_head=mine.kv.start)
    keys, values = cache.write(k, project("v_proj", SPEC.kv_heads, mine.kv))

    # [batch, KV heads, group, seq, SIZE], so that each KV head broadcasts over its group.
    grouped = ops.reshape(q, (q.shape[0], len(mine.kv), -1, q.shape[2], SIZE))
    scores = ops.matmul(grouped, ops.unsqueeze(keys, 2), transpose_b=True, scale=SIZE**-0.5)
    visible = ops.arange(cache.capacity) <= ops.unsqueeze(positions, 1, 2, 4)
    attended = ops.matmul(ops.softmax(ops.where(visible, scores, -1e30)), ops.unsqueeze(values, 2))
    output = layers.Linear(weights.scope("o_proj"), HIDDEN, HIDDEN, columns=channels(mine.query))
    return output(ops.merge_heads(ops.reshape(attended, q.shape)))


def forward(weights, ids, tokens):
    def norm(name, x):
        return layers.Norm(gb.NormSpec(eps=config["rms_norm_eps"]), weights.scope(name), HIDDEN)(x)

    def layer(index, x):
        at = f"model.layers.{index}"
        x = x + attention(weights.scope(f"{at}.self_attn"), norm(f"{at}.input_layernorm", x), tokens)
        return x + layers.MLP(MLP, weights.scope(f"{at}.mlp"))(norm(f"{at}.post_attention_layernorm", x))

    table = weights.scope("model.embed_tokens")
    return layers.pipeline(
        ids,
        tokens,
        layer,
        layers=config["num_hidden_layers"],
        hidden_size=HIDDEN,
        embed=lambda ids: layers.Embedding(table, VOCAB, HIDDEN)(ids),
        head=lambda x: layers.Head(table, VOCAB, HIDDEN)(norm("model.norm", x)),
    )


oracle = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32).requires_grad_(False)
model = gb.LanguageModel(
    forward,
    VOCAB,
    checkpoint.weights,
    tokenizer=checkpoint.folder,
    reference=lambda ids: oracle(torch.tensor(ids)[None]).logits[0].numpy(),
)

with tempfile.TemporaryDirectory() as folder:
    gb.build(model, folder, tp=3, pp=2)
    with gb.load(folder) as loaded:
        print(loaded.generate("What is the capital of France?"))
    report = gb.verify(folder, source=model)
print(f"{report.headline}; relative error {report['prefill'].error:.1e}")
raise SystemExit(not report.ok)
