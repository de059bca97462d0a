"""Collects metric samples, and renders them in the Prometheus text format."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

Labels = Mapping[str, str]


class MetricDesc(NamedTuple):
    """The name, help text and type of a metric."""

    name: str
    help: str
    kind: Literal["gauge", "counter"] = "gauge"


class Exposition(Collector):
    """The samples of one scrape, grouped by metric."""

    def __init__(self) -> None:
        self._metrics: dict[MetricDesc, Metric] = {}

    def add(self, metric: MetricDesc, labels: Labels, value: float | None) -> None:
        """Add a sample without its empty labels, or do nothing if the value is unknown."""
        if value is not None:
            if metric not in self._metrics:
                self._metrics[metric] = Metric(metric.name, metric.help, "gauge")
            present = {name: text for name, text in labels.items() if text}
            self._metrics[metric].add_sample(metric.name, present, value)

    def collect(self) -> Iterable[Metric]:
        return self._metrics.values()

    def render(self) -> bytes:
        """Return the samples in the text format."""
        text = b"\n" + generate_latest(self)
        # prometheus_client appends _total to the name of a counter, but dcgm-exporter's names have
        # no suffix. So every metric is rendered as a gauge, and its TYPE line is corrected here:
        # https://github.com/prometheus/client_python/blob/master/prometheus_client/exposition.py
        for name, _help, kind in self._metrics:
            if kind != "gauge":
                heading = f"\n# TYPE {name} ".encode()
                text = text.replace(heading + b"gauge\n", heading + f"{kind}\n".encode())
        return text[1:]
