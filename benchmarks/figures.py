"""The results of benchmarks, and the comparison of two measurements over interleaved rounds."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

ROUNDS = 5


@dataclass
class Figure:
    """One measured value and its target. `str` gives its row in the table of results."""

    name: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    detail: str = ""

    def __str__(self) -> str:
        if self.at_most is not None:
            target, met = f"≤ {self.at_most:.3g}", self.value <= self.at_most
        else:
            assert self.at_least is not None
            target, met = f"≥ {self.at_least:g}", self.value >= self.at_least
        result = f"{float(f'{self.value:.3g}'):g}{self.unit}"
        cells = (self.name, result, target + self.unit, "yes" if met else "**MISS**", self.detail)
        return f"| {' | '.join(cells)} |"


def compare(
    name: str,
    top: Callable[[], float],
    bottom: Callable[[], float],
    *,
    at_most: float | None = None,
    at_least: float | None = None,
    unit: str = "ms",
    rounds: int = ROUNDS,
) -> Figure:
    """Return the median ratio of two measurements in seconds, which take turns at going first."""
    top(), bottom()  # This round only warms up.
    pairs = [(top(), bottom()) if n % 2 else (bottom(), top())[::-1] for n in range(rounds)]
    ratios = [a / b for a, b in pairs]
    scale = {"µs": 1e6, "ms": 1e3}[unit]
    a, b = (float(f"{statistics.median(side) * scale:.3g}") for side in zip(*pairs, strict=True))
    detail = f"{a:g} against {b:g} {unit}; rounds {min(ratios):.3g} to {max(ratios):.3g}"
    return Figure(name, statistics.median(ratios), "×", at_most, at_least, detail)
