"""The checks. Each says when it applies, runs, and judges."""

from graphbuilder.verification.checks import consistency, outputs, positions, quality, text, weights

# In this order the graph is loaded once as it ships, once with exact activations, and once with its inside
# shown.
CHECKS = (
    weights.weights,
    positions.tables_and_windows,
    text.tokenizer,
    text.stop_tokens,
    quality.quantization,
    quality.on_text,
    quality.against,
    outputs.prefill,
    outputs.decode,
    outputs.transformers,
    consistency.chunking,
    consistency.batching,
    consistency.causality,
    outputs.layers,
    positions.far_positions,
    positions.last_slot,
    consistency.finite,
)
