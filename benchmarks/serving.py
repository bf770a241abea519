"""`graphbuilder serve` with SmolLM2-135M in int4, through the openai client on the same cores."""

import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from openai import OpenAI, OpenAIError

import graphbuilder as gb
from benchmarks.common import GRAPHBUILDER, SMOLLM, THREADS, in_turns, print_machine, print_table, seconds

CLIENTS, TOKENS, PREFIX, REQUESTS, ROUNDS = 16, 128, 1000, 500, 5
LONG_ROWS, LONG_PROMPT, CACHE_MB = 4, 3000, 128
random = np.random.default_rng(0)


@contextmanager
def serving(folder: Path, *flags: object) -> Iterator[tuple[OpenAI, psutil.Process]]:
    command = [*GRAPHBUILDER, "serve", folder, "--port", 0, "--threads", THREADS, *flags]
    with psutil.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield (
                OpenAI(base_url=process.stdout.readline().split()[-1], api_key="none", max_retries=0),
                process,
            )
        finally:
            process.terminate()


def prompt(length: int) -> list[int]:
    return random.integers(100, 40000, length).tolist()


def story() -> str:
    return f"{random.integers(10**6)}. Here is a very long story about the sea. Once upon a time"


def arrivals(client: OpenAI, given: str | list[int]) -> list[float]:
    """The time at which a streamed request was sent, and those at which its tokens came."""
    sent = time.perf_counter()
    chunks = client.completions.create(model="", prompt=given, max_tokens=TOKENS, stream=True)
    return [sent, *(time.perf_counter() for _ in chunks)]


def throughput(client: OpenAI, clients: int) -> list[float]:
    """Tokens a second, and the median and the 99th percentile of the milliseconds to each token."""
    with ThreadPoolExecutor(clients) as pool:
        times = list(pool.map(partial(arrivals, client), [story() for _ in range(clients)]))
    waits = [1e3 * np.diff(each) for each in times]
    first, later = [each[0] for each in waits], np.concatenate([each[1:] for each in waits])
    rate = sum(map(len, waits)) / (max(map(max, times)) - min(map(min, times)))
    return [rate, *np.percentile(first, [50, 99]), *np.percentile(later, [50, 99])]


def long_rows(client: OpenAI, prompts: list[list[int]], *, with_short_ones: bool) -> list[float]:
    """The milliseconds between a long row's tokens, and how many short requests were answered meanwhile."""
    done, answered = threading.Event(), []

    def come_and_go() -> None:
        while with_short_ones and not done.is_set():
            answered.append(client.completions.create(model="", prompt=prompt(8), max_tokens=4))

    with ThreadPoolExecutor(1 + len(prompts)) as pool:
        pool.submit(come_and_go)
        times = list(pool.map(partial(arrivals, client), prompts))
        done.set()
    return [1e3 * np.mean([np.diff(each[1:]).mean() for each in times]), len(answered)]


def beside_short_requests(folder: Path, kernels: str) -> tuple[object, ...]:
    # Each ends in a count, which the model goes on with. After the first round they are in the prefix cache.
    with gb.load(folder) as model:
        counting = model.tokenizer.encode(", ".join(map(str, range(40))))
    prompts = [(prompt(LONG_PROMPT) + counting)[-LONG_PROMPT:] for _ in range(LONG_ROWS)]
    with serving(folder, "--kernels", kernels) as (client, _):
        contenders = {
            str(on): partial(long_rows, client, prompts, with_short_ones=on) for on in (False, True)
        }
        (alone, _), (beside, answered) = in_turns(contenders, 3).values()
    return kernels, alone, beside, beside.over(alone), answered


def growth_under_a_limit(folder: Path) -> tuple[object, ...]:
    """The server's growth in MiB, while it is asked for several times as much cache as it may have."""

    def peak() -> float:
        return int(Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    with serving(folder, "--cache-memory", CACHE_MB) as (client, server):
        # So that onnxruntime has all the memory that its steps need.
        for warming in (prompt(256), [prompt(4) for _ in range(CLIENTS)]):
            client.completions.create(model="", prompt=warming, max_tokens=2)
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")
        before = peak()
        stories = [story() * int(count) for count in random.integers(1, 20, 2 * CLIENTS)]
        client.completions.create(model="", prompt=stories, max_tokens=2 * TOKENS)
        return CACHE_MB, f"{peak() - before:.0f}", f"{(peak() - before) / CACHE_MB:.2f}x"


def first_token(client: OpenAI, prefix: list[int] | None) -> list[float]:
    tokens = (prefix or prompt(PREFIX)) + prompt(16)
    return [1e3 * seconds(lambda: client.completions.create(model="", prompt=tokens, max_tokens=1))]


def mixed_request(client: OpenAI, index: int) -> bool:
    """Chats and completions, streamed or not, sampled or not, and some whose client leaves."""
    options = {"model": "", "max_tokens": 1 + index % 7, "temperature": index % 2, "stream": index % 3 == 0}
    try:
        if index % 4:
            turn = {"role": "user", "content": f"Say something about the number {index}."}
            reply = client.chat.completions.create(messages=[turn], **options)
        else:
            reply = client.completions.create(prompt=prompt(1 + index % 61), **options)
        if options["stream"] and index % 5 == 0:
            reply.close()
            return True
        return ([*reply][-1] if options["stream"] else reply).choices[0].finish_reason is not None
    except OpenAIError:
        return False


def usual_load(client: OpenAI, server: psutil.Process) -> None:
    rows, done = [], 0
    with ThreadPoolExecutor(CLIENTS) as pool:
        for part in np.split(np.arange(REQUESTS), 5):
            done += sum(pool.map(partial(mixed_request, client), part.tolist()))
            rows.append((part[-1] + 1, part[-1] + 1 - done, round(server.memory_info().rss / 1e6)))
    print_table("Mixed requests", ("so far", "failed", "the server's MB"), rows)
    results = in_turns({str(n): partial(throughput, client, n) for n in (1, CLIENTS)}, ROUNDS)
    print_table(
        "Tokens a second, and milliseconds to a token",
        ("clients", "ratio", "tokens a second", "first, median", "first, 99%", "later, median", "later, 99%"),
        [(clients, figures[0].over(results["1"][0]), *figures) for clients, figures in results.items()],
    )
    contenders = {
        "new": partial(first_token, client, None),
        "repeated": partial(first_token, client, prompt(PREFIX)),
    }
    (new,), (repeated,) = in_turns(contenders, ROUNDS).values()
    print_table(
        "Milliseconds to the first token",
        ("a new prefix", "a repeated one", "ratio"),
        [(new, repeated, new.over(repeated))],
    )


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        build = gb.build(SMOLLM, scratch, quantize="int4")
        with serving(build) as opened:
            usual_load(*opened)
        print_table(
            f"Milliseconds a token for {LONG_ROWS} rows of {LONG_PROMPT}",
            ("kernels", "alone", "beside short requests", "ratio", "short ones answered"),
            [beside_short_requests(build, kernels) for kernels in ("native", "stock")],
        )
        print_table("MiB", ("--cache-memory", "the server's growth", "ratio"), [growth_under_a_limit(build)])
