"""Runs the server: HTTP on a thread of rank 0, and the engine on every rank's main thread."""

import gc
import ipaddress
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any

import uvicorn
from fastapi import FastAPI

from graphbuilder.core.signature import Task
from graphbuilder.runtime.engine.engine import Engine
from graphbuilder.runtime.engine.scheduler import SchedulerConfig
from graphbuilder.runtime.engine.sequence import Output
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.tasks.conditioned import generation_task
from graphbuilder.runtime.tasks.embed import EmbeddingTask
from graphbuilder.runtime.tasks.generate import GenerationTask
from graphbuilder.runtime.tasks.images import ImageTask
from graphbuilder.serving.app import Routes, Served
from graphbuilder.serving.metrics import Metrics
from graphbuilder.serving.requests import GenerationRequest, Request, RequestQueue
from graphbuilder.util.errors import InputError, OptionError

# Idle ranks meet this often, far within any deadline. They sleep in between, since MPI's waits spin.
_IDLE_SECONDS = 0.02
_OBJECTS_PER_COLLECTION = 2000
# After SIGTERM, the longest that open requests are waited for.
_DRAIN_SECONDS = 600
# The prompt tokens of one step: alone, and while others wait for their next token.
_PREFILL_TOKENS, _PREFILL_TOKENS_BESIDE_DECODE = 256, 64
# The prefixes that are kept, besides one for each running sequence.
_FINISHED_PREFIXES = 16


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    key: str | None


@dataclass(frozen=True)
class Limits:
    batch: int
    queue: int
    cache_bytes: int

    def scheduler_config(self) -> SchedulerConfig:
        return SchedulerConfig(
            max_sequences=self.batch,
            cache_bytes=self.cache_bytes,
            prefixes=self.batch + _FINISHED_PREFIXES,
            prefill_tokens=_PREFILL_TOKENS,
            prefill_tokens_beside_decode=_PREFILL_TOKENS_BESIDE_DECODE,
        )


def serve(executor: Executor, name: str, address: Address, limits: Limits) -> None:
    """Serves until SIGTERM, and returns once the open requests have been answered."""
    task, queue, world = _task_of(executor), RequestQueue(limits.batch + limits.queue), executor.world
    engine = Engine[Any](task, limits.scheduler_config())
    metrics = Metrics(limits.cache_bytes)
    # The command line collects seldom, to start fast. But requests leave cycles that hold native memory.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    if is_first := world.communicators[0].rank == 0:
        routes = Routes(task, name, queue, metrics, engine.scheduler.pool.most_tokens)
        _start_http(routes.app(address.key), name, address, queue)
    else:
        # Rank 0 says when to stop.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while True:
        timeout = 0 if engine.scheduler.has_unfinished else _IDLE_SECONDS
        if not is_first:
            time.sleep(timeout)
        arrived = world.exchange("waiting for requests", queue.take(timeout if is_first else 0))[0]
        if arrived.closed:
            return
        for request_id in arrived.aborted:
            engine.scheduler.abort(request_id)
        for request_id, request in arrived.new.items():
            try:
                engine.scheduler.add(request_id, _sequences(task, request))
            except Exception as error:
                queue.deliver(Output(request_id, 0, result=engine.failure_from(error)))
        outputs = engine.step()
        metrics.observe(engine.scheduler)
        for output in outputs:
            queue.deliver(output)


def _task_of(executor: Executor) -> Served:
    if executor.signature.task == Task.FUNCTION and executor.signature.images:
        return ImageTask(executor)
    if not executor.signature.takes_tokens:
        raise InputError("this build is a layer: it takes tensors, which the OpenAI protocol cannot carry")
    if executor.signature.task == Task.EMBED:
        return EmbeddingTask(executor)
    task = generation_task(executor)
    # So that a build without a tokenizer is refused now.
    task.tokenizer.encode("")
    return task


def _sequences(task: Served, request: Request) -> list[Any]:
    if not isinstance(request, GenerationRequest):
        return request.sequences
    assert isinstance(task, GenerationTask)
    return list(map(task.sequence, request.prompts, request.params, range(len(request))))


def _start_http(app: FastAPI, name: str, address: Address, queue: RequestQueue) -> None:
    listener = _listen(address)
    http = uvicorn.Server(
        uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=_DRAIN_SECONDS)
    )

    def run() -> None:
        try:
            http.run([listener])
        finally:
            queue.close()

    def drain(*_: object) -> None:
        http.should_exit = True

    signal.signal(signal.SIGTERM, drain)
    threading.Thread(target=run, name="HTTP", daemon=True).start()
    host, port = listener.getsockname()[:2]
    if not (address.key or ipaddress.ip_address(host).is_loopback):
        print("warning: anyone who can reach this address can use the model; see --api-key", file=sys.stderr)
    print(f"Serving {name!r} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)


def _listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server((address.host, address.port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise OptionError(f"cannot listen on {address.host}:{address.port}: {error}") from None
    # Each token is sent as soon as it is made.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
