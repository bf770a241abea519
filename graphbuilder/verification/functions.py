"""Verifies a function: an imported ONNX file against the original, or a user's against its reference."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from graphbuilder.core.errors import DeviceError, Error, InputError, SourceError
from graphbuilder.core.signature import Port
from graphbuilder.models import Definition
from graphbuilder.reference.encoders import SpeechReference
from graphbuilder.runtime.tasks.function import Arrays, checked_inputs, free_sizes, run_step
from graphbuilder.runtime.tasks.inputs import is_float
from graphbuilder.verification import products
from graphbuilder.verification.builds import BuildUnderTest
from graphbuilder.verification.checks.kernels import worst_products
from graphbuilder.verification.first_process import on_first_process
from graphbuilder.verification.nodes import first_divergence
from graphbuilder.verification.original import OriginalFile
from graphbuilder.verification.report import TOLERANCES, Check, Report, StepError, relative_error
from graphbuilder.verification.under_test import CannotRunError, Mode
from graphbuilder.verification.weight_errors import WeightError, as_stored, compare_weights

T = TypeVar("T")
Oracle = Callable[..., Mapping[str, ArrayLike]]
# The batch, the first other free axis, and the step to each next one. The first two that the original takes
# are used, since a UNet takes only multiples of a power of two.
_SIZES = ((2, 13, 2), (1, 20, 8), (1, 16, 8), (2, 32, 32), (1, 64, 0))
# Our kernels round activations otherwise than onnxruntime's, and may be so much further from the exact
# result.
_ROUNDING_MARGIN, _MOST_ROUNDING = 3, 0.15


class FunctionVerifier:
    """Under MPI, every process makes the same calls, and only the first has the `source`."""

    def __init__(
        self, build: BuildUnderTest, source: Definition | None, reference: Oracle | None, has_kernels: bool
    ) -> None:
        self._build, self._source, self._has_kernels = build, source, has_kernels
        self._reference = reference or (source.oracle if source else None)
        self._world, self._tolerance = build.world, build.traits.usual_tolerance
        self._is_imported = build.manifest.source.kind == "onnx" and reference is None
        self._has_source, self._has_reference = self._first(lambda: (bool(source), bool(self._reference)))
        self._is_built_in = self._first(lambda: isinstance(self._reference, SpeechReference))
        self._divergence: StepError | None = None
        self._coverage: list[str] = []
        self._twins: dict[bool, BuildUnderTest] = {}

    def report(self, path: str, structure: Sequence[Check], inputs: Mapping[str, ArrayLike] | None) -> Report:
        checks, ports = list(structure), self._build.manifest.graph.inputs
        if all(check.status == "passed" for check in structure):
            samples = self._first(self._samples) if inputs is None else [checked_inputs(ports, inputs)]
            checks += self._checks(samples)
            sizes = (", ".join(f"{k} = {n}" for k, n in free_sizes(ports, each).items()) for each in samples)
            kind = "random inputs" if inputs is None else "the given inputs"
            self._coverage[:0] = [f"{kind}{f', with {each}' if each else ''}" for each in sizes]
        is_compared = any(check.name == "outputs" and check.status != "skipped" for check in checks)
        compared = is_compared if self._is_imported or self._has_reference else None
        notes = self._build.manifest.notes
        return Report(
            path, tuple(checks), self._divergence, (), None, compared, tuple(self._coverage), notes=notes
        )

    def _checks(self, samples: Sequence[Arrays]) -> Iterator[Check]:
        is_sharded = self._world.size > 1
        for name, applies, run in (
            ("weights", self._build.traits.bits and self._has_source, self._weights),
            ("outputs", True, self._outputs),
            ("wiring", self._needs_wiring, self._wiring),
            ("ranks", is_sharded, self._ranks),
            ("one rank", is_sharded and self._has_source and not self._is_imported, self._one_rank),
            ("kernels", self._build.traits.bits if self._build.library else self._has_kernels, self._kernels),
        ):
            try:
                yield from [Check.measured(name, *run(samples))] if applies else []
            except CannotRunError as reason:
                yield Check(name, "skipped", str(reason))
            except (DeviceError, InputError, SourceError):
                raise
            except Error as error:
                yield Check(name, "failed", str(error))

    def _weights(self, samples: Sequence[Arrays]) -> tuple[float, float, str]:
        def worst() -> tuple[float, str]:
            return max(((each.excess, each.shard.weight) for each in self._weight_errors), default=(0.0, ""))

        excess, name = self._first(worst)
        if excess > 1:
            self._divergence = StepError(None, None, "weights", excess, 1, name)
        return (
            excess,
            1,
            f"'{name}' differs from the source's" if excess > 1 else "rounding explains every error",
        )

    def _outputs(self, samples: Sequence[Arrays]) -> tuple[float, float, str]:
        if not (self._is_imported or self._has_reference):
            raise CannotRunError("a function of your own needs a `reference`")
        expected = self._first(lambda: [self._expected(inputs) for inputs in samples])
        errors = [_distance(self._run(x, Mode.EXACT), y) for x, y in zip(samples, expected, strict=True)]
        if max(errors) > self._tolerance and self._is_imported and not self._divergence:
            worst = samples[errors.index(max(errors))]
            self._divergence = first_divergence(self._build, self._original, worst, self._tolerance)
        against = "the original file" if self._is_imported else "the reference"
        if self._build.traits.bits:
            plain = self._first(lambda: self._expected(samples[0], quantized=False))
            loss = _distance(self._run(samples[0], Mode.AS_SHIPPED), plain)
            self._coverage.append(
                f"quantization moves the outputs by up to {loss:.2g} of their largest value"
            )
            against += ", with the quantized weights"
        return max(errors), self._tolerance, f"against {against}"

    @property
    def _needs_wiring(self) -> bool:
        return (
            self._has_reference
            and self._build.traits.is_lossy
            and not (self._is_imported or self._is_built_in)
        )

    def _wiring(self, samples: Sequence[Arrays]) -> tuple[float, float, str]:
        def error() -> float:
            floats = self._in_floats(quantized=False)
            outputs = (outputs_by_rank(floats, x, Mode.EXACT)[0] for x in samples)
            return max(map(_distance, outputs, (self._expected(x, quantized=False) for x in samples)))

        return (
            self._first(error),
            TOLERANCES["fp32"],
            "the same function, built in float32, against the reference",
        )

    def _in_floats(self, *, quantized: bool) -> BuildUnderTest:
        """The function in floats on one rank, with the build's rounded weights or with the source's."""
        if self._source is None:
            raise CannotRunError("it needs the function itself, as in gb.verify(folder, source=function)")
        if quantized not in self._twins:
            weights = self._source.weights
            self._twins[quantized] = self._build.in_floats(
                self._source, as_stored(weights, self._weight_errors) if quantized else weights
            )
        return self._twins[quantized]

    def _ranks(self, samples: Sequence[Arrays]) -> tuple[float, float, str]:
        everyones = self._world.exchange(
            "comparing the ranks' outputs", self._by_rank(samples[0], Mode.EXACT)
        )
        first, *others = (outputs for process in everyones for outputs in process)
        return max(_distance(each, first) for each in others), self._tolerance, "every rank against rank 0"

    def _one_rank(self, samples: Sequence[Arrays]) -> tuple[float, float, str]:
        def alone() -> Arrays:
            twin = self._in_floats(quantized=bool(self._build.traits.bits))
            return outputs_by_rank(twin, samples[0], Mode.EXACT)[0]

        error = _distance(self._run(samples[0], Mode.EXACT), self._first(alone))
        return error, self._tolerance, "against the same function, built for one rank"

    def _kernels(self, samples: Sequence[Arrays]) -> tuple[float, float, str]:
        exact, stock, native = (
            self._run(samples[0], mode) for mode in (Mode.EXACT, Mode.AS_SHIPPED, Mode.NATIVE)
        )
        detail, rounding = "our kernels against onnxruntime's", _ROUNDING_MARGIN * _distance(stock, exact)
        # A packed graph has only our kernels.
        if rounding <= _MOST_ROUNDING and not self._build.library:
            return _distance(native, exact), self._tolerance + rounding, detail
        error, name = max(self._world.exchange("comparing products", worst_products(self._build)))
        findings = [
            (error, products.TOLERANCE, f"each kind of quantized product alone, such as {name}"),
            (_distance(self._run(samples[0], Mode.NATIVE_EXACT), exact), self._tolerance, detail),
        ]
        return max(findings, key=lambda each: each[0] / each[1])

    def _samples(self) -> list[Arrays]:
        ports = self._build.manifest.graph.inputs
        made = random_inputs(ports)
        has_free_axes = any(isinstance(dim, str) for port in ports.values() for dim in port.shape)
        # A spectrogram's reference is slow, and only its batch is free.
        if samples := list(
            islice(filter(self._original_takes, made), 1 + (has_free_axes and not self._is_built_in))
        ):
            reach = 0 if self._is_imported or self._is_built_in else self._build.longest_reach
            return [*samples, _random_inputs(ports, 1, reach + 8, 0)] if reach else samples
        raise InputError(
            "the original file runs on none of the inputs that were made up; pass --input IN.npz"
        )

    def _original_takes(self, inputs: Arrays) -> bool:
        if not self._is_imported:
            return True
        with suppress(Error):
            outputs = OriginalFile(self._original_path)(**inputs).values()
            return all(np.isfinite(y.astype(np.float64)).all() for y in outputs)
        return False

    def _expected(self, inputs: Arrays, *, quantized: bool = True) -> Mapping[str, ArrayLike]:
        if self._is_imported:
            return (self._original if quantized else OriginalFile(self._original_path))(**inputs)
        if quantized and self._build.traits.bits and not self._is_built_in:
            return outputs_by_rank(self._in_floats(quantized=True), inputs, Mode.EXACT)[0]
        reference = self._reference
        assert reference is not None
        if isinstance(reference, SpeechReference) and self._build.traits.bits and quantized:
            reference = replace(reference, weights=as_stored(reference.weights, self._weight_errors))
        expected = reference(
            **{k: x.astype(np.float64 if is_float(x.dtype) else x.dtype) for k, x in inputs.items()}
        )
        names = self._build.manifest.graph.outputs.keys()
        if not isinstance(expected, Mapping) or names - expected.keys():
            raise InputError(f"the reference must return a dict of {', '.join(names)}")
        return expected

    @property
    def _original_path(self) -> Path:
        return Path((self._source.origin if self._source else self._build.manifest.source).location)

    @cached_property
    def _original(self) -> OriginalFile:
        is_quantized = self._source and self._build.traits.bits
        stored = (
            as_stored(self._source.weights, self._weight_errors) if self._source and is_quantized else None
        )
        return OriginalFile(self._original_path, stored)

    @cached_property
    def _weight_errors(self) -> list[WeightError]:
        assert self._source is not None
        return compare_weights(
            self._build.shards(self._source.weights), self._source.weights, calibrated=False
        )

    def _by_rank(self, inputs: Arrays, mode: Mode) -> list[Arrays]:
        return outputs_by_rank(self._build, inputs, mode)

    def _run(self, inputs: Arrays, mode: Mode) -> Arrays:
        return self._world.exchange("comparing outputs", self._by_rank(inputs, mode)[0])[0]

    def _first(self, work: Callable[[], T]) -> T:
        return on_first_process(self._world, work)


def outputs_by_rank(build: BuildUnderTest, inputs: Arrays, mode: Mode) -> list[Arrays]:
    """The outputs of each rank of this process."""
    step, names = run_step(build.executor(mode), inputs), build.manifest.graph.outputs
    return [{name: np.array(binding.values[name].read()) for name in names} for binding in step.bindings]


def _distance(actual: Arrays, expected: Mapping[str, ArrayLike]) -> float:
    return max(relative_error(values, expected[name]) for name, values in actual.items())


def random_inputs(ports: Mapping[str, Port]) -> Iterator[Arrays]:
    """Inputs of several sizes, the smallest first."""
    return (_random_inputs(ports, *sizes) for sizes in _SIZES)


def _random_inputs(ports: Mapping[str, Port], batch: int, first: int, step: int) -> Arrays:
    """Normal floats. Integers are 0 or 1, which suits ids and masks alike, and a row starts with a 1."""
    inner = dict.fromkeys(dim for port in ports.values() for dim in port.shape[1:] if isinstance(dim, str))
    sizes: dict[int | str, int] = {name: first + step * index for index, name in enumerate(inner)}
    random, inputs = np.random.default_rng(first), {}
    for name, port in ports.items():
        shape = [dim if isinstance(dim, int) else sizes.get(dim, batch) for dim in port.shape]
        values = random.standard_normal(shape)
        if not is_float(np.dtype(port.dtype)):
            np.atleast_1d(values)[..., :1] = 1
            values = np.where(values > -1, 1.0, 0.0)
        inputs[name] = np.asarray(values, port.dtype)
    return inputs
