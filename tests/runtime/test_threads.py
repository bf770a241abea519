"""The in-process communicator never hangs."""

import threading

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.runtime.ranks.threads import ThreadWorld


def reduce(world, rank, size=2):
    result = np.empty(size, np.float32)
    world.communicators[rank].all_reduce(
        "the test's sum", tuple(range(world.size)), np.full(size, rank, np.float32), result
    )
    return result.tolist()


def test_a_rank_that_raises_is_named_and_leaves_no_message_behind():
    world = ThreadWorld(3, timeout=600)
    assert world.run(lambda rank: reduce(world, rank)) == [[3, 3]] * 3
    for _ in range(2):
        with pytest.raises(gb.Error, match="rank 1 failed: division by zero"):
            world.run(lambda rank: 1 / 0 if rank == 1 else reduce(world, rank))
    assert world.run(lambda rank: reduce(world, rank, size=3)) == [[3, 3, 3]] * 3


@pytest.mark.parametrize(
    ("others_wait", "message"), [(True, "for rank 2 in the test's sum"), (False, "rank 2 made no progress")]
)
@pytest.mark.parametrize("ranks", [3, 9])
def test_a_rank_that_stalls_is_named(others_wait, message, ranks):
    world, never = ThreadWorld(ranks, timeout=0.3), threading.Event()
    with pytest.raises(gb.Error, match=message):
        world.run(lambda rank: never.wait() if rank == 2 else others_wait and reduce(world, rank))
    never.set()


def test_a_large_group_sums_through_its_first_member():
    world = ThreadWorld(9, timeout=600)
    assert world.run(lambda rank: reduce(world, rank)) == [[36, 36]] * 9


@pytest.mark.parametrize("ranks", [3, 9])
def test_ranks_that_disagree_on_a_size_fail(ranks):
    world = ThreadWorld(ranks, timeout=600)
    with pytest.raises(gb.Error, match="were expected"):
        world.run(lambda rank: reduce(world, rank, size=2 + rank))


def test_closing_a_model_ends_its_threads(built):
    folder = built("llama", tp=3)
    before = set(threading.enumerate())
    with gb.load(folder):
        started = set(threading.enumerate()) - before
    for thread in started:
        thread.join(30)
    assert len(started) == 3 and not any(thread.is_alive() for thread in started)
