"""A build is right, or fails to load, in every onnxruntime from 1.22 up; and right in OpenVINO."""

import functools
import subprocess
import sys

import numpy as np
import pytest

from graphbuilder.core.target import Version
from graphbuilder.folder.reading import read_manifest
from graphbuilder.runtime.ranks.communicator import DEFAULT_TIMEOUT
from graphbuilder.runtime.ranks.threads import ThreadWorld
from graphbuilder.verification.under_test.base import Mode
from graphbuilder.verification.under_test.builds import BuildUnderTest
from tests.runtimes.consumers import CURRENT, HERE, drive, environment, error_of
from tests.support import tiny

pytestmark = pytest.mark.runtimes
_IN_COVERING_RUN = (22, 23, 26)
VERSIONS = [
    pytest.param(f"onnxruntime-1.{minor}", marks=[] if minor in _IN_COVERING_RUN else [pytest.mark.full])
    for minor in range(22, 32)
] + [CURRENT]
OLDEST = "onnxruntime-1.22"
# Between them: windows, a Q/K norm, partial and interleaved rotary, learned positions and folded decode.
VARIED = ["qwen2", "qwen3", "glm", "gpt2", "gpt_bigcode"]
OTHER_BUILDS = [
    {"runtime": runtime, "target": target, "cache": cache}
    for runtime in (None, OLDEST, "onnxruntime-1.23", "onnxruntime-1.26")
    for target in ("cpu", "portable")
    for cache in ("static", "growing")
] + [{"runtime": "genai"}, {"runtime": "transformers.js"}]


@pytest.fixture(scope="session")
def oracle(checkpoint):
    cached = functools.cache(lambda family, row: tiny.logits(checkpoint(family)[1], row))
    return lambda family: lambda row: cached(family, tuple(row))


def assert_right(runtime, builds, tolerance=1e-4):
    """`builds` pairs each folder with its oracle. Returns what the runtime printed."""
    results, printed = drive(runtime, [folder for folder, _ in builds])
    faults = []
    for (folder, oracle), result in zip(builds, results, strict=True):
        manifest = read_manifest(folder)
        what = (manifest.main.decoder.family, manifest.options.model_dump(exclude_defaults=True))
        too_old = runtime != "openvino" and Version.parse(runtime[12:]) < Version.parse(
            manifest.lowest_onnxruntime
        )
        if isinstance(result, str):
            faults += [(what, result[:300])] * (not too_old)
            continue
        for scenario, logits in result.items():
            if isinstance(logits, str):
                documented = scenario == "a batch of chunks" and not manifest.main.batched_chunks
                faults += [(what, scenario, logits[:300])] * (not documented)
            elif not (error := error_of(logits, scenario, oracle)) < tolerance:
                faults.append((what, scenario, error))
    assert not faults, "\n".join(map(str, faults[:8]))
    return printed


@pytest.mark.parametrize("runtime", [OLDEST, "onnxruntime-1.26", CURRENT, "openvino"])
def test_every_family_built_for_the_oldest_onnxruntime(built, oracle, runtime):
    name = runtime if runtime == "openvino" else OLDEST
    builds = [(built(family, runtime=name), oracle(family)) for family in tiny.FAMILIES]
    assert {read_manifest(folder).lowest_onnxruntime for folder, _ in builds} == {"1.22"} or name != OLDEST
    assert_right(runtime, builds)


@pytest.mark.parametrize("runtime", VERSIONS)
def test_right_or_refused(built, oracle, runtime):
    assert_right(runtime, [(built(f, **options), oracle(f)) for f in VARIED for options in OTHER_BUILDS])


def test_portable_builds_in_openvino(built, oracle):
    choices = [{"cache": "growing"}, {"cache": "static"}, {"runtime": OLDEST}]
    assert_right(
        "openvino", [(built(f, target="portable", **o), oracle(f)) for f in VARIED[:4] for o in choices]
    )


def test_a_plain_session_has_nothing_to_warn_about(built, oracle):
    assert (
        assert_right(CURRENT, [(built("llama", target="portable", cache="growing"), oracle("llama"))]) == ""
    )


@pytest.mark.parametrize("runtime", [OLDEST, "onnxruntime-1.23", "onnxruntime-1.26", "openvino"])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    # onnxruntime's quantized kernels round activations to 8 bits, which the dequantized floats do not.
    [({"quantize": "int4"}, 0.1), ({"quantize": "int8"}, 0.1), ({"dtype": "fp16"}, 0.03)],
    ids=["int4", "int8", "fp16"],
)
def test_other_precisions(built, runtime, options, tolerance):
    def in_floats(family):
        """The same weights in the current onnxruntime. Each target stores int8 in its own way."""
        target = read_manifest(built(family, runtime=runtime, **options)).options.target
        folder = built(family, target=target, quantize=options.get("quantize"))
        subject = BuildUnderTest(folder, read_manifest(folder), ThreadWorld(1, DEFAULT_TIMEOUT), "cpu", 1)
        return lambda row: subject.start(Mode.EXACT).feed([np.array(row)])[0]

    builds = [(built(f, runtime=runtime, **options), in_floats(f)) for f in ("llama-tied", "qwen2", "gpt2")]
    assert_right(runtime, builds, tolerance)


def test_tokenizers_1_gives_the_ids_that_older_versions_give(tmp_path):
    from tests.support.tokenizer_files import TEXTS, WRITERS

    folders = [tmp_path / str(index) for index in range(len(WRITERS))]
    for folder, write in zip(folders, WRITERS.values(), strict=True):
        folder.mkdir()
        write(folder)
    script = f"""
import sys, tokenizers
from pathlib import Path
from graphbuilder.specs.models import Encoding
from graphbuilder.text.pair_tokenizer import PairTokenizer
from graphbuilder.core.source import read_text_files
from graphbuilder.text.tokenizer import tokenizer_from
print(tokenizers.__version__[0])
for tokenizer in (tokenizer_from(read_text_files(Path(name))) for name in sys.argv[1:]):
    for ids in (tokenizer.encode_prompt(text, chat=chat) for text in {TEXTS} for chat in (True, False)):
        print(ids, ascii(tokenizer.decode(ids)))
files = {{"vocab.txt": "\\n".join("[UNK] [CLS] [SEP] a b".split()).encode()}}
pairs = PairTokenizer(files, Encoding(vocab_size=5, token_types=2), 8)
print(pairs.encode("a b " * 9), pairs.encode("a", "b " * 9))
"""
    old, new = (
        subprocess.check_output(
            [sys.executable, "-c", script, *folders], env=env, text=True, cwd=HERE
        ).splitlines()
        for env in (None, environment("tokenizers-1"))
    )
    assert new[0] != "0" and len(old) > 50 and new[1:] == old[1:]
