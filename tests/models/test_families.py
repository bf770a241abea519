"""Every family against transformers, through prefill, decode and a ragged batch."""

import pytest

from tests.support import tiny
from tests.support.internals import without_query_lengths
from tests.support.parity import BUILDS, assert_matches, label, matrix


@pytest.mark.parametrize(("family", "options"), matrix(tiny.FAMILIES, BUILDS, quick=1))
def test_matches_transformers(checkpoint, built, family, options):
    assert_matches(built(family, **options), checkpoint(family)[1])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"target": "portable", "tp": 3, "pp": 2, "patch": 2}], ids=label)
@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_other_settings_match_transformers(checkpoint, built, variant, options):
    assert_matches(built(variant, **options), checkpoint(variant)[1])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"cache": "growing"}, {"tp": 2, "ulysses": 2}, {"pp": 2}], ids=label)
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss"])
def test_the_route_of_a_gpu_without_query_lengths(checkpoint, built, family, options, monkeypatch):
    without_query_lengths(monkeypatch)
    monkeypatch.setattr("graphbuilder.runtime.engine.runner.CHUNK", 5)
    assert_matches(built(family, **options), checkpoint(family)[1])
