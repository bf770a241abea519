"""`graphbuilder serve` with SmolLM2-135M in fp32, through the openai client on the same cores."""

import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
from openai import OpenAI, OpenAIError

import graphbuilder as gb
from benchmarks.common import GRAPHBUILDER, SMOLLM, THREADS, in_turns, print_machine, print_table, seconds

CLIENTS, TOKENS, PREFIX, REQUESTS, ROUNDS = 8, 64, 1000, 1000, 5
random = np.random.default_rng(0)


def prompt(length: int) -> list[int]:
    return random.integers(100, 40000, length).tolist()


def throughput(client: OpenAI, clients: int) -> list[float]:
    def ask(index: int) -> int:
        text = f"{random.integers(10**6)}. Here is a very long story about the sea. Once upon a time"
        return client.completions.create(model="", prompt=text, max_tokens=TOKENS).usage.completion_tokens

    counts: list[int] = []
    with ThreadPoolExecutor(clients) as pool:
        elapsed = seconds(lambda: counts.extend(pool.map(ask, range(clients))))
    return [sum(counts) / elapsed]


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


def main(client: OpenAI, server: psutil.Process) -> None:
    rows, done = [], 0
    with ThreadPoolExecutor(CLIENTS) as pool:
        for part in np.split(np.arange(REQUESTS), 5):
            done += sum(pool.map(partial(mixed_request, client), part.tolist()))
            rows.append((part[-1] + 1, part[-1] + 1 - done, round(server.memory_info().rss / 1e6)))
    print_table("Mixed requests", ("so far", "failed", "the server's MB"), rows)
    (one,), (many,) = in_turns(
        {str(n): partial(throughput, client, n) for n in (1, CLIENTS)}, ROUNDS
    ).values()
    print_table("Tokens a second", ("1 client", f"{CLIENTS} clients", "ratio"), [(one, many, many.over(one))])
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
        command = [
            *GRAPHBUILDER,
            "serve",
            gb.build(SMOLLM, scratch),
            "--port",
            "0",
            "--threads",
            str(THREADS),
        ]
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                main(
                    OpenAI(base_url=process.stdout.readline().split()[-1], api_key="none", max_retries=0),
                    process,
                )
            finally:
                process.terminate()
