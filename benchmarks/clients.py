"""A server's memory under 16 clients that come and go, 500 requests each, on a tiny model of each task."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import clients
from tests.support.servers import serving

ROUNDS, REQUESTS = 5, 100


def main() -> None:
    for task in sys.argv[1:] or clients.MODELS:
        wrong, sizes = 0, []
        with (
            TemporaryDirectory() as scratch,
            serving(clients.build_for(task, Path(scratch)), strict=False) as client,
        ):
            for _ in range(ROUNDS):
                wrong += clients.disagreements(client, task, REQUESTS)
                sizes.append(f"{client.process.memory_info().rss / 2**20:.0f}")
        print(
            f"{task}: {wrong} wrong answers; MiB after each {REQUESTS} requests a client: {', '.join(sizes)}"
        )


if __name__ == "__main__":
    main()
