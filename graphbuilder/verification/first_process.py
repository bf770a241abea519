"""Work that only the first process of a job does, such as running the reference."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread
from typing import TypeVar

from graphbuilder.runtime.ranks.communicator import World

T = TypeVar("T")
_HEARTBEAT_SECONDS = 0.25
# The processor time, in one heartbeat, that tells work from a stall.
_BUSY_SECONDS = 0.002


def on_first_process(world: World, work: Callable[[], T]) -> T:
    """The result, for every process, of work that only the first one does.

    The first keeps answering while it computes, so the others' deadline catches a stall but not slow
    work.
    """
    if world.processes == 1:
        return work()
    outcome: Future[T] = Future()
    if is_first := world.communicators[0].rank == 0:
        Thread(target=_settle, args=(outcome, work), daemon=True).start()
    while True:
        done = is_first and _is_done_after_progress(outcome)
        message = (outcome.exception(), None if outcome.exception() else outcome.result()) if done else None
        if answer := world.exchange("waiting for the reference", message)[0]:
            break
    if answer[0]:
        raise answer[0]
    result: T = answer[1]  # type: ignore[assignment]
    return result


def _is_done_after_progress(outcome: "Future[T]") -> bool:
    """Waits until the work has ended or has been seen to use the processor, and says whether it ended."""
    while True:
        before = time.process_time()
        if wait([outcome], _HEARTBEAT_SECONDS).done:
            return True
        if time.process_time() - before > _BUSY_SECONDS:
            return False


def _settle(outcome: "Future[T]", work: Callable[[], T]) -> None:
    try:
        outcome.set_result(work())
    except Exception as error:
        outcome.set_exception(error)
