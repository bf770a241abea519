"""The engine's loop."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, Protocol

from graphbuilder.runtime.engine.fixed_shapes import runner_for
from graphbuilder.runtime.engine.runner import ModelRunner
from graphbuilder.runtime.engine.scheduler import S, Scheduler, SchedulerConfig
from graphbuilder.runtime.engine.sequence import Output
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.util.errors import Error, RankError, summary


class EngineTask(Protocol[S]):
    """How a task's sequences go through the model."""

    @property
    def executor(self) -> Executor: ...

    def split(self, runner: ModelRunner, batch: Mapping[S, int]) -> Iterable[dict[S, int]]:
        """A step's sequences, in groups that each take one forward pass."""

    def run(self, runner: ModelRunner, group: Mapping[S, int]) -> list[Output]:
        """Runs so many tokens of each sequence in one forward pass."""


class Engine(Generic[S]):
    """Runs requests, each of any number of sequences, a step at a time."""

    def __init__(self, task: EngineTask[S], config: SchedulerConfig | None = None) -> None:
        self._task, self._runner = task, runner_for(task.executor)
        self.scheduler = Scheduler[S](task.executor, config or SchedulerConfig())

    def step(self) -> list[Output]:
        """Runs one step. Whatever fails in it ends only sequences, unless it has ended the ranks."""
        outputs: list[Output] = []
        with self._task.executor.turn:
            try:
                batch = self.scheduler.schedule()
                self._run_passes(batch, outputs)
                self.scheduler.postprocess(batch, outputs)
            except Exception as error:
                failure = self.failure_from(error)
                done = {(each.request_id, each.index) for each in outputs if each.result is not None}
                lost = (each for each in self.scheduler.reset() if (each.request_id, each.index) not in done)
                outputs += [sequence.output(failure) for sequence in lost]
        return outputs

    def failure_from(self, error: Exception) -> Error:
        """The result of the sequences that an exception ends. It raises if the ranks cannot go on."""
        if isinstance(error, RankError) and not self._task.executor.world.outlives_failure:
            raise error
        if not isinstance(error, Error | MemoryError):
            logging.getLogger("graphbuilder").error("a step failed", exc_info=error)
            return Error(f"a step failed with {type(error).__name__}: {summary(error)}")
        # Its frames would keep the pass's memory for as long as the error is kept.
        error.__traceback__ = error.__context__ = None
        return error if isinstance(error, Error) else Error("the model ran out of memory")

    def _run_passes(self, batch: dict[S, int], outputs: list[Output]) -> None:
        """A pass that fails ends its own sequences, and the later passes wait for the next step."""
        for group in self._task.split(self._runner, batch):
            try:
                outputs += self._task.run(self._runner, group)
            except Exception as error:
                failure = self.failure_from(error)
                for sequence in group:
                    outputs.append(sequence.output(failure))
                    if sequence.cache:
                        sequence.cache.spoil()
                self.scheduler.pool.recover()
                return

    def run(self, sequences: Iterable[S]) -> Iterator[Output]:
        """The outputs of one request that has the engine to itself. It raises the first error."""
        self.scheduler.add(0, sequences)
        while self.scheduler.has_unfinished:
            for output in self.step():
                if isinstance(output.result, Error):
                    raise output.result
                yield output

    def results(self, sequences: Iterable[S]) -> list[Any]:
        """Each sequence's result, in order, from such a request."""
        results = {output.index: output.result for output in self.run(sequences) if output.result is not None}
        return [results[index] for index in sorted(results)]
