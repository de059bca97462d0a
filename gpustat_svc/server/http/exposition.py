"""Collects samples by name, and writes them in Prometheus' text format."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

Labels = Mapping[str, str]


class Series(NamedTuple):
    name: str
    help: str
    kind: Literal["gauge", "counter"] = "gauge"


class Exposition(Collector):
    def __init__(self) -> None:
        self._metrics: dict[Series, Metric] = {}

    def add(self, series: Series, labels: Labels, value: float | None) -> None:
        """An unknown value is left out, and so is an empty label."""
        if value is not None:
            if series not in self._metrics:
                self._metrics[series] = Metric(series.name, series.help, "gauge")
            filled = {name: text for name, text in labels.items() if text}
            self._metrics[series].add_sample(series.name, filled, value)

    def collect(self) -> Iterable[Metric]:
        return self._metrics.values()

    def render(self) -> bytes:
        text = b"\n" + generate_latest(self)
        # The library would add _total to a counter's name, and dcgm-exporter's have none.
        for name, _help, kind in self._metrics:
            if kind != "gauge":
                heading = f"\n# TYPE {name} ".encode()
                text = text.replace(heading + b"gauge\n", heading + f"{kind}\n".encode())
        return text[1:]


def value_at(message: Any, path: str) -> float | None:
    """The field at a path such as power.draw_watts, if it is set."""
    *parents, name = path.split(".")
    for parent in parents:
        message = getattr(message, parent)
    return float(getattr(message, name)) if message.HasField(name) else None
