"""What a report of a correct build must say, and the layers that are verified."""

import json
from pathlib import Path

LAYERS = {
    "folded": {"heads": 8, "kv_heads": 1, "head_dim": 16, "rotary": {}},
    "everything": {
        "kv_heads": 2,
        "mask": True,
        "head_mask": True,
        "window": 5,
        "softcap": 4.0,
        "qk_norm": True,
    },
    "probabilities": {"mask": "boolean", "head_mask": True, "probabilities": True, "rotary": {}},
    "half cache": {"cache_dtype": "fp16", "head_dim": 16, "rotary": {}},
    "bidirectional": {"causal": False, "rotary": {}, "mask": "boolean"},
    "cross": {"context_size": 20, "kv_heads": 1, "mask": True, "probabilities": True},
    "plain cross": {"context_size": 20},
}


def assert_all_passed(report, *, on_gpu=False):
    """No check failed or was skipped, and none is missing that such a graph must get."""
    assert [check for check in report.checks if check.status != "passed"] == []
    assert report.ok and report.divergence is None
    assert {check.name for check in report.checks} >= required_checks(Path(report.path)) - (
        {"kernels"} if on_gpu else set()
    )


def required_checks(path):
    common = {"onnx", "weights", "prefill", "batching", "layers", "finite"}
    causal = {"positions", "decode", "chunking", "causality", "far positions", "last slot"}
    if not (path / "manifest.json").exists():
        return common | causal
    manifest = json.loads((path / "manifest.json").read_text())
    signature, ranks = manifest["signature"], len(manifest["ranks"])
    signature = dict.fromkeys(("context_length", "embedding_size", "state_size")) | signature
    takes_only_ids = (signature["vocab_size"] or signature["encoding"]) and not (
        signature["context_length"] or signature["embedding_size"]
    )
    has_state = any(
        cache.get("slots") or cache.get("kind") == "index"
        for rank in manifest["ranks"]
        for cache in rank["caches"]
    )
    further = [
        (True, {"files", "target", "kernels"}),
        (signature["causal"], causal - {"last slot"}),
        # A recurrent state or an index cannot be made up, so a long prompt stands in for a full cache.
        (signature["causal"] and not (has_state or signature["context_length"]), {"last slot"}),
        (signature["vocab_size"], {"last token", "generation", "stop tokens"}),
        (signature["encoding"], {"text settings"}),
        (signature["context_size"], {"decode"}),
        (manifest["options"]["quantize"], {"quantization"}),
        (ranks > 1, {"collectives", "ranks"}),
        (signature["context_length"], {"prompt settings", "encoder files", "encoder onnx"}),
        (signature["embedding_size"], {"embeddings"}),
        (signature["state_size"], {"hidden states"}),
        (signature.get("images"), {"preprocessing", "image tokens"}),
        (
            ranks == 1 and takes_only_ids and "attention_mask" in manifest["graphs"]["main"]["inputs"],
            {"padding"},
        ),
    ]
    return common.union(*(names for applies, names in further if applies))
