"""Runs the server: HTTP on a thread of rank 0, and the scheduler on every rank's main thread."""

import ipaddress
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass

import uvicorn

from graphbuilder.core.errors import InputError, OptionError
from graphbuilder.runtime.model import Model
from graphbuilder.serving.app import make_app
from graphbuilder.serving.jobs import Desk, Limits
from graphbuilder.serving.scheduler import Scheduler, cache_tokens

# Idle ranks meet this often, far within any deadline. They sleep in between, since MPI's waits spin.
_IDLE_SECONDS = 0.02
# After SIGTERM, the longest that open requests are waited for.
_DRAIN_SECONDS = 600


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    key: str | None


def serve(model: Model, name: str, address: Address, limits: Limits) -> None:
    """Returns after SIGTERM, once the open requests have been answered."""
    if not (model.is_decoder or model.is_encoder):
        raise InputError("this build is a layer: it takes tensors, which the OpenAI protocol cannot carry")
    # So that a build without a tokenizer is refused now.
    model.tokenizer.encode("")
    world, desk = model._engine.world, Desk(limits)
    is_first = world.communicators[0].rank == 0
    if is_first:
        _start_http(model, name, address, limits, desk)
    else:
        # Rank 0 says when to stop.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    scheduler = Scheduler(model, limits, desk.deliver)
    while True:
        patience = _IDLE_SECONDS if scheduler.is_idle else 0
        if not is_first:
            time.sleep(patience)
        orders = world.exchange("waiting for requests", desk.take_orders(patience if is_first else 0))[0]
        if orders.closed:
            return
        scheduler.step(orders)


def _start_http(model: Model, name: str, address: Address, limits: Limits, desk: Desk) -> None:
    listener = _listen(address)
    app = make_app(model, name, desk, address.key, cache_tokens(model._engine.manifest, limits))
    http = uvicorn.Server(
        uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=_DRAIN_SECONDS)
    )

    def run() -> None:
        try:
            http.run([listener])
        finally:
            desk.close()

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
