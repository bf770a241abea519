"""What `verify` found."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from graphbuilder.util.printable import printable

# The largest error allowed, as a fraction of the largest expected value, where no reference can measure what
# rounding does to the model.
TOLERANCES = {"fp32": 2e-4, "fp16": 3e-2, "bf16": 2e-1}
_ROWS_FOR_A_MEDIAN = 16


@dataclass(frozen=True)
class Check:
    """One check's result. A skipped check says why in `detail`."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""
    error: float | None = None
    tolerance: float | None = None

    @property
    def cells(self) -> tuple[str, ...]:
        """Its name, status, error, tolerance and detail, as text."""
        error, tolerance = (
            "" if number is None else f"{number:.2g}" for number in (self.error, self.tolerance)
        )
        return self.name, self.status, error, tolerance, self.detail

    @staticmethod
    def measured(name: str, error: float, tolerance: float, detail: str = "") -> "Check":
        return Check(name, "passed" if error <= tolerance else "failed", detail, error, tolerance)


@dataclass(frozen=True)
class StepError:
    """How far one step of one layer is from the reference. The embedding and the head have no `layer`."""

    rank: int | None
    layer: int | None
    step: str
    error: float
    tolerance: float = 0.0
    # The source's name for the weight that is at fault, if one is.
    weight: str | None = None

    def __str__(self) -> str:
        place = [f"{name} {n}" for name, n in (("rank", self.rank), ("layer", self.layer)) if n is not None]
        what = f"the weight {self.weight} is wrong" if self.weight else f"off by {self.error:.2g}"
        return f"{', '.join([*place, self.step])}: {what}"


@dataclass(frozen=True)
class Report:
    """The result of `verify`.

    `steps` has the error at every step inside the model, and `divergence` is where a fault begins. `compared`
    says whether the outputs were held against a source, and is None if no source was known. `coverage` says
    what the checks reached, and `unreached` what they did not. `quality` has the figures on a text, by what
    they compare with. `uncompared` has the outputs and graphs that nothing was held against, which leave a
    graph with a source unverified. `notes` say what was merged into the source, left out of it, or ignored.
    """

    path: str
    checks: tuple[Check, ...]
    divergence: StepError | None = None
    steps: tuple[StepError, ...] = ()
    quantization: dict[str, float] | None = None
    compared: bool | None = True
    coverage: tuple[str, ...] = ()
    quality: dict[str, dict[str, Any]] = field(default_factory=dict)
    unreached: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    uncompared: tuple[str, ...] = ()
    # What to pass, if the model has a reference that was not given.
    missing_reference: str | None = None

    def after(self, name: str, earlier: "Report") -> "Report":
        """Joins this report to that of the graph called `name`, which runs before this one."""
        checks = (replace(check, name=f"{name} {check.name}") for check in earlier.checks)
        place = earlier.divergence and replace(earlier.divergence, step=f"{name} {earlier.divergence.step}")
        return replace(
            self,
            checks=(*checks, *self.checks),
            divergence=place or self.divergence,
            compared=self.compared and earlier.compared,
            uncompared=(*earlier.uncompared, *self.uncompared),
            coverage=(*(f"in the {name}, {line}" for line in earlier.coverage), *self.coverage),
            unreached=(*(f"in the {name}, {line}" for line in earlier.unreached), *self.unreached),
        )

    def strictly(self) -> "Report":
        """The report in which each skipped check has failed."""
        checks = (
            replace(check, status="failed", detail=f"skipped: {check.detail}")
            if check.status == "skipped"
            else check
            for check in self.checks
        )
        return replace(self, checks=tuple(checks))

    @property
    def verdict(self) -> Literal["ok", "failed", "unverified"]:
        if any(check.status == "failed" for check in self.checks):
            return "failed"
        return "unverified" if self.compared is False or (self.compared and self.uncompared) else "ok"

    @property
    def ok(self) -> bool:
        """True if no check failed, and if a source was known, the graph was compared with it."""
        return self.verdict == "ok"

    @property
    def headline(self) -> str:
        caveats = {
            None: ". There is no source, so only self-consistency was checked",
            False: ". The graph is unverified: no comparison with its source could run",
            True: f". Nothing was compared with {', '.join(self.uncompared)}" if self.uncompared else "",
        }
        if self.missing_reference:
            caveats[False] = (
                f". The model has a reference, which its folder cannot hold; pass {self.missing_reference}"
            )
        caveat = "" if self.verdict == "failed" else caveats[self.compared]
        return f"{self.verdict.upper()}: {self.summary}{caveat}"

    @property
    def remarks(self) -> list[str]:
        """The lines between the checks and the verdict."""
        return [
            *(f"Covered: {line}" for line in self.coverage),
            *(f"Not reached: {line}" for line in (*self.unreached, *self.uncompared)),
            *(f"Note: {line}" for line in self.notes),
            *([f"First divergence: {self.divergence}"] if self.divergence else []),
        ]

    def __str__(self) -> str:
        width = max((len(check.name) for check in self.checks), default=0)
        rows = [
            "{:{width}}  {:7}  {:>7}  {:>9}  {}".format(*check.cells, width=width) for check in self.checks
        ]
        return printable("\n".join([*rows, *self.remarks, self.headline]))

    def __bool__(self) -> bool:
        return self.ok

    def __getitem__(self, name: str) -> Check:
        return {check.name: check for check in self.checks}[name]

    @property
    def summary(self) -> str:
        statuses = [check.status for check in self.checks]
        return ", ".join(f"{statuses.count(s)} {s}" for s in ("failed", "passed", "skipped") if s in statuses)

    def to_json(self) -> str:
        """The report as JSON, in which an infinite error is null."""
        return json.dumps(
            {"ok": self.ok, "verdict": self.verdict, **_finite(asdict(self))}, indent=2, allow_nan=False
        )


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def relative_error(
    actual: ArrayLike, expected: ArrayLike, scale: float | None = None, near_ties: ArrayLike | None = None
) -> float:
    """The largest error, as a fraction of `scale` or of the largest expected value.

    A wrong shape or a NaN gives infinity. `near_ties` marks the rows whose experts rounding may change, which
    count only towards the median row's error.
    """
    a, b = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if a.shape != b.shape or not (np.isfinite(a).all() and np.isfinite(b).all()):
        return math.inf
    errors = np.abs(a - b) / (scale or np.abs(b).max(initial=0) or 1)
    if near_ties is None or not np.any(near_ties):
        return float(errors.max(initial=0))
    by_row = errors.reshape(len(errors), -1).max(axis=1)
    typical = np.median(by_row) if len(by_row) >= _ROWS_FOR_A_MEDIAN else 0
    return float(by_row[np.logical_not(near_ties)].max(initial=typical))
