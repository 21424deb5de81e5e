"""The server's Prometheus metrics, and the middleware that counts and stamps every response."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Info, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from starlette.datastructures import MutableHeaders, QueryParams
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from anyshift.serving.schema import Answer
from anyshift.serving.streams import Streams

FINGERPRINT_HEADER = "X-Anyshift-Model"
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, streams: Streams) -> None:
        self.streams, self.registry = streams, CollectorRegistry()
        own: dict[str, Any] = {"namespace": "anyshift", "registry": self.registry}

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, **own)

        self.requests = counter("requests", "Requests that were answered.", "route", "status")
        self.answers = counter("answers", "Images that were given each class.", "label")
        self.abstentions = counter("abstentions", "Images whose label was withheld.")
        self.unreadable = counter("unreadable_files", "Files that could not be decoded.")
        self.unrecorded = counter("unrecorded", "Answers that could not be kept.", "record")
        meaning = "Seconds from a request's headers to its response."
        self.latency = Histogram("request_seconds", meaning, ["route"], buckets=SECONDS, **own)
        fingerprint = streams.fingerprints[streams.model.site]
        Info("model", "The model that is served.", **own).info({"fingerprint": fingerprint})
        for site in streams.model.sites.values():
            for name in site.classes:  # so that a class that is never answered shows as 0
                self.answers.labels(name)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)  # type: ignore[arg-type]

    def count(self, answers: Iterable[Answer]) -> None:
        for answer in answers:
            if answer.error:
                self.unreadable.inc()
            elif answer.abstained:
                self.abstentions.inc()
            else:
                self.answers.labels(answer.label).inc()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the streams' figures as they stand, so that a stream that is reset leaves none."""
        statuses = self.streams.statuses()
        gauges: dict[str, tuple[str, list[float | None]]] = {
            "images": ("Images since the stream began.", [x.images for x in statuses]),
            "drift": ("From 0, like the source, to 1.", [x.drift.score for x in statuses]),
            "confidence": ("The recent mean, unadapted.", [x.drift.confidence for x in statuses]),
        }
        for name, (meaning, values) in gauges.items():
            family = GaugeMetricFamily(f"anyshift_stream_{name}", meaning, labels=["stream"])
            for status, value in zip(statuses, values, strict=True):
                if value is not None:
                    site = "" if status.site == self.streams.model.site else f"{status.site}/"
                    family.add_metric([site + status.name], value)
            yield family


class Observed:
    """Middleware that counts a response before it is sent, and adds the site's fingerprint."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, streams = time.monotonic(), self.metrics.streams

        async def observed(message: Message) -> None:
            if message["type"] == "http.response.start":
                # The route's pattern, since clients could fill the memory with paths.
                route = getattr(scope.get("route"), "path", "other")
                self.metrics.requests.labels(route, message["status"]).inc()
                self.metrics.latency.labels(route).observe(time.monotonic() - began)
                known, site = streams.fingerprints, QueryParams(scope["query_string"]).get("site")
                fingerprint = known.get(site or "", known[streams.model.site])
                MutableHeaders(scope=message)[FINGERPRINT_HEADER] = fingerprint
            await send(message)

        await self.app(scope, receive, observed)
