"""The checks. Each says when it applies, runs, and judges."""

from graphbuilder.verification.checks import consistency, kernels, outputs, positions, quality, text, weights

# This order loads the graph the fewest times.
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
    kernels.kernels,
    consistency.finite,
)
