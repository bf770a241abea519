"""The choice of keys in plain Python, one query at a time."""

import numpy as np


def chosen_keys(q, k, query, seen, top_k, *, weights=None, mod=None, block=1, pool=None, recent=0):
    """The set of keys that a query takes of the first `seen`. q is [heads, size], and k [tokens, size]."""

    def score(vector, key):
        products = q @ vector
        changed = mod(products, np.arange(len(q)), query, key) if mod else products
        return (changed * (1 if weights is None else weights)).sum()

    blocks = [range(start, min(start + block, seen)) for start in range(0, seen, block)]
    scores, besides = {}, set()
    for number, keys in enumerate(blocks):
        if 0 <= query // block - number < recent:
            scores[number] = np.inf
        elif not pool:
            scores[number] = max(score(k[key], key) for key in keys)
        elif len(keys) == block:
            scores[number] = score(pool(k[keys]), keys[-1])
        if pool and len(keys) < block:
            besides = set(keys)
    best = sorted(scores, key=lambda number: -scores[number])[:top_k]
    return besides.union(*(blocks[number] for number in best))
