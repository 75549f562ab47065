"""What `/metrics` reports to Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("raincap_requests", "Requests answered.", ["route", "status"], registry=registry)
        self.seconds = Histogram(
            "raincap_request_seconds",
            "Time from a request's headers to the end of its answer.",
            ["route"],
            buckets=(0.01, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120),
            registry=registry,
        )
        self.held = Gauge("raincap_requests_held", "Requests that take a place in the queue.", registry=registry)
        self.waiting = Gauge("raincap_photos_waiting", "Photos whose turn has not come.", registry=registry)
        self.batch_photos = Histogram(
            "raincap_batch_photos", "Photos captioned together.", buckets=(1, 2, 4, 8, 16, 32, 64), registry=registry
        )
