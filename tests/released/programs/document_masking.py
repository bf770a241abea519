"""Several documents packed into one row, each of which sees only itself, on ring x tensor ranks."""

import tempfile

import numpy as np

import graphbuilder as gb

SPEC = gb.AttentionSpec(hidden_size=64, heads=4, kv_heads=2, rotary=gb.RotarySpec(), max_length=1024)
LENGTHS = [150, 7, 93]


def same_document(head, query, key, document):
    return document[query] == document[key]


x = np.random.default_rng(0).standard_normal((1, sum(LENGTHS), SPEC.hidden_size))
document = np.repeat(range(len(LENGTHS)), LENGTHS)[None]

with tempfile.TemporaryDirectory() as folder:
    gb.build(SPEC, folder, ring=2, tp=2, token_inputs={"document": "int64"}, mask_mod=same_document)
    report = gb.verify(folder)
    with gb.load(folder) as model:
        # The last token comes in a step of its own, and the earlier tokens' documents are cached.
        state = model.start()
        steps = [state.feed(x[:, part], document=document[:, part]) for part in (slice(-1), slice(-1, None))]

# Rotary sees only distances, so each document gives what it would give alone.
with tempfile.TemporaryDirectory() as folder, gb.load(gb.build(SPEC, folder)) as plain:
    alone = np.hstack([plain.start().feed(part) for part in np.split(x, np.cumsum(LENGTHS[:-1]), axis=1)])

error = np.abs(np.hstack(steps) - alone).max() / np.abs(alone).max()
print(f"{report}\nPacked against one at a time: relative error {error:.1e}")
assert report.ok and error < 1e-4
