"""Every decoder family, at opset 17 and with fixed shapes, in runtimes that know nothing of ours."""

import pytest
import torch

from tests.runtimes.consumers import CURRENT, FIXED_SCENARIO, drive, error_of
from tests.support import tiny
from tests.support.fixed_shapes import FIXED

pytestmark = pytest.mark.runtimes


@pytest.mark.parametrize("runtime", [CURRENT, "openvino"])
def test_every_family_matches_transformers(checkpoint, built, runtime):
    results, _ = drive(runtime, [built(family, **FIXED) for family in [*tiny.FAMILIES, *tiny.SPARSE]])
    errors = {}
    for family, result in zip([*tiny.FAMILIES, *tiny.SPARSE], results, strict=True):
        logits, oracle = result if isinstance(result, str) else result[FIXED_SCENARIO], checkpoint(family)[1]
        assert not isinstance(logits, str), f"{family}: {logits}"
        with torch.no_grad():
            errors[family] = error_of(
                logits, FIXED_SCENARIO, lambda row, model=oracle: model(torch.tensor([row])).logits[0].numpy()
            )
    assert {family: error for family, error in errors.items() if error > 2e-4} == {}
