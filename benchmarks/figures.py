"""Results, and the interleaved rounds that ratios come from."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

ROUNDS = 5


@dataclass
class Figure:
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


class Comparison(NamedTuple):
    ratio: float
    detail: str


def compare(
    top: Callable[[], float], bottom: Callable[[], float], unit: str, rounds: int = ROUNDS
) -> Comparison:
    """The median ratio of two times in seconds. Each takes its turn at going first."""
    top(), bottom()  # Warm-up.
    pairs = [(top(), bottom()) if n % 2 else (bottom(), top())[::-1] for n in range(rounds)]
    ratios = [a / b for a, b in pairs]
    scale = {"µs": 1e6, "ms": 1e3}[unit]
    a, b = (float(f"{statistics.median(side) * scale:.3g}") for side in zip(*pairs, strict=True))
    spread = f"rounds {min(ratios):.3g} to {max(ratios):.3g}"
    return Comparison(statistics.median(ratios), f"{a:g} against {b:g} {unit}; {spread}")
