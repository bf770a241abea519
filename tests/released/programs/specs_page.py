import numpy as np

import graphbuilder as gb

spec = gb.AttentionSpec(hidden_size=64, heads=4, context_size=32, mask=True)
with gb.load(gb.build(spec, "cross")) as model:
    state = model.start(context=np.ones((2, 77, 32)), context_lengths=[77, 20])
    y = state.feed(np.ones((2, 10, 64)), lengths=[10, 6], mask=np.arange(77) > 0)
assert y.shape == (2, 10, 64)
