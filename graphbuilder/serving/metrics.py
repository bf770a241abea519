"""What `/metrics` tells Prometheus."""

import time
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from graphbuilder.runtime.engine.scheduler import Scheduler
from graphbuilder.runtime.engine.sequence import Completion, Output

_SECONDS = tuple(scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5))


class Metrics:
    def __init__(self, cache_limit: int) -> None:
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "graphbuilder", "registry": self.registry}
        Gauge("cache_limit_bytes", "--cache-memory.", **own).set(cache_limit)
        self.open_requests = Gauge("requests_open", "Requests that wait or run.", **own)
        self._waiting = Gauge("sequences_waiting", "Sequences that wait to start or to resume.", **own)
        self._running = Gauge("sequences_running", "Sequences in the batch.", **own)
        self._cache = Gauge("cache_bytes", "The running sequences' caches.", **own)
        self._prefixes = Gauge("prefix_cache_bytes", "The prefix cache.", **own)
        self._preemptions = Counter("preemptions", "Sequences that lost their cache to others.", **own)
        self.prompt_tokens = Counter("prompt_tokens", "The prompt tokens of finished answers.", **own)
        self.prefix_hits = Counter("prefix_hit_tokens", "Those that came from the prefix cache.", **own)
        self.generated_tokens = Counter("generated_tokens", "The tokens of finished answers.", **own)
        own["buckets"] = _SECONDS
        self.first_token = Histogram("time_to_first_token_seconds", "From queueing to a first output.", **own)
        self.later_token = Histogram("time_between_tokens_seconds", "Between a sequence's outputs.", **own)
        self.latency = Histogram("request_seconds", "From queueing to a request's last output.", **own)
        self._preemptions_seen = 0

    def observe(self, scheduler: Scheduler[Any]) -> None:
        """Reads the scheduler, on the engine's thread."""
        self._waiting.set(len(scheduler.preempted) + sum(map(len, scheduler.waiting.values())))
        self._running.set(len(scheduler.running))
        self._cache.set(scheduler.pool.running_bytes)
        self._prefixes.set(scheduler.pool.prefix_cache.nbytes)
        self._preemptions.inc(scheduler.preemptions - self._preemptions_seen)
        self._preemptions_seen = scheduler.preemptions


class RequestTimer:
    """Records one request's latencies and tokens."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._start = metrics, time.monotonic()
        self._last_output: dict[int, float] = {}

    def observe(self, output: Output, *, is_last: bool) -> None:
        metrics, now = self._metrics, time.monotonic()
        histogram = metrics.later_token if output.index in self._last_output else metrics.first_token
        histogram.observe(now - self._last_output.get(output.index, self._start))
        self._last_output[output.index] = now
        if isinstance(result := output.result, Completion):
            metrics.prompt_tokens.inc(result.prompt_tokens)
            metrics.prefix_hits.inc(result.cached_tokens)
            metrics.generated_tokens.inc(len(result.tokens))
        if is_last:
            metrics.latency.observe(now - self._start)
