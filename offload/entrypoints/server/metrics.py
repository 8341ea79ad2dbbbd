"""Logs a line for each request, and exports metrics for Prometheus."""

import logging
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from offload.entrypoints.server.page_routes import PAGE_FILES
from offload.entrypoints.server.service import Service
from offload.entrypoints.server.transport import CLIENT_CLOSED_REQUEST

logger = logging.getLogger(__name__)

# These are logged only when they fail.
_POLLED_ROUTES = ("/health", "/metrics", "/status", "/v1/models", "/markdown", *PAGE_FILES)
_BUCKETS_S = (0.01, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)


def build_registry(service: Service) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_EngineCollector(service))
    ProcessCollector(registry=registry)
    return registry


class _EngineCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        models = self._service.models
        status = models.engine_status
        for name, text, value in (
            ("sequences_running", "Replies under way.", status.num_running if status else 0),
            ("sequences_waiting", "Replies that wait for room.", status.num_waiting if status else 0),
            ("requests_waiting_for_model", "Requests whose model is not loaded yet.", models.num_waiting),
            ("prefixes", "Entries in the prefix cache.", status.num_prefixes if status else 0),
            ("request_memory_bytes", "Set aside for open requests.", self._service.memory.held_nbytes),
        ):
            yield GaugeMetricFamily(f"offload_{name}", text, value)
        counts = models.counts
        for name, text, counter in (
            ("sweeps", "Passes over the weights.", "num_sweeps"),
            ("prompt_tokens_computed", "Prompt tokens that were computed.", "computed_tokens"),
            ("prompt_tokens_cached", "Prompt tokens that were found in the cache.", "cached_tokens"),
            ("generated_tokens", "Tokens of replies.", "generated_tokens"),
            ("drafted_tokens", "Draft tokens that were verified.", "drafted_tokens"),
            ("accepted_tokens", "Draft tokens that the model chose too.", "accepted_tokens"),
            ("read_bytes", "Read from disk.", "nbytes_read"),
        ):
            yield CounterMetricFamily(f"offload_{name}", text, counts[counter])
        for name, text in (("budget", "The ceiling."), ("weight", "Weights."), ("cache", "KV and state.")):
            family = GaugeMetricFamily(f"offload_{name}_bytes", text, labels=["tier"])
            for tier, use in status.tiers.items() if status else ():
                if (nbytes := getattr(use, f"{name}_nbytes")) is not None:
                    family.add_metric([tier], nbytes)
            yield family


class MetricsMiddleware:
    """Times and logs each request. Neither the log nor a label ever holds a request's text."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._durations = Histogram(
            "offload_request_seconds",
            "From a request's first byte to the end of its response.",
            ["route", "status"],
            buckets=_BUCKETS_S,
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()
        status = CLIENT_CLOSED_REQUEST

        async def tracked_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, tracked_send)
        finally:
            seconds = time.perf_counter() - start
            route = scope["path"] if "endpoint" in scope and not scope["path_params"] else "other"
            self._durations.labels(route, status).observe(seconds)
            if status != 200 or route not in _POLLED_ROUTES:
                outcome = scope["state"].get("outcome")
                line = f"{scope['method']:.20} {scope['raw_path'].decode():.100} {status} in {seconds:.2f} s"
                logger.info("%s", f"{line}: {outcome}" if outcome else line)
