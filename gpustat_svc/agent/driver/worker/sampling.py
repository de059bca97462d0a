"""Runs the samplers that a reading needs on one GPU, and keeps the results of the others."""

import copy
import functools
import time
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from gpustat_svc.agent.driver.worker.probe import Probe
from gpustat_svc.agent.driver.worker.samplers import SAMPLERS, Group, Sampler
from gpustat_svc.v1 import snapshot_pb2 as pb

# A sampler that failed runs again after this long, even if its fields are not due.
RETRY_AFTER_SECONDS = 0.9
FAILURES = (pb.MISSING_REASON_FAILED, pb.MISSING_REASON_TIMED_OUT)


class _Outcome(NamedTuple):
    """What a sampler's last run gave besides its values."""

    missing: Sequence[pb.Missing] = ()
    conditions: Sequence[pb.Condition] = ()
    is_final: bool = False
    retry_at: float | None = None


_PLAIN = _Outcome()


class Sampling:
    """One GPU's values from earlier reads, and the totals of its samplers."""

    def __init__(self) -> None:
        self.totals: dict[str, list[float]] = {}  # The runs, seconds and failures, by name.
        self._values = pb.Gpu()
        self._outcomes: dict[str, _Outcome] = {}
        self._now = 0.0

    def begin(self, probe: Probe, *, in_full: bool) -> None:
        """Start a read from the last one's values, and declare the NVML fields that it may need."""
        index, uuid, self._now = probe.gpu.index, probe.gpu.uuid, time.monotonic()
        probe.gpu.CopyFrom(self._values)
        probe.gpu.index, probe.gpu.uuid = index, uuid
        probe.due = set(_samplers_of(None if in_full else frozenset(probe.fields)))
        for name, outcome in self._outcomes.items():
            if outcome.is_final:
                probe.due.discard(name)
            elif outcome.retry_at is not None and outcome.retry_at <= self._now:
                probe.due.add(name)
        probe.field_scopes = _field_scopes(frozenset(probe.due))

    def run(self, group: Group, probe: Probe) -> None:
        for sampler in SAMPLERS[group]:
            if sampler.name in probe.due or (sampler.is_also_due and sampler.is_also_due(probe)):
                self._run_one(sampler, probe)
            elif (outcome := self._outcomes.get(sampler.name, _PLAIN)) is not _PLAIN:
                for missing in outcome.missing:
                    probe.add_missing(missing.field, missing.reason)
                for condition in outcome.conditions:
                    probe.add_condition(condition)

    def finish(self, probe: Probe) -> None:
        # CopyFrom would leak, because a message frees no memory for as long as it lives:
        # https://github.com/protocolbuffers/protobuf/blob/main/docs/upb/design.md#arenas
        self._values = copy.copy(probe.gpu)
        self._values.ClearField("missing")
        self._values.ClearField("health")

    def _run_one(self, sampler: Sampler, probe: Probe) -> None:
        gpu, began = probe.gpu, time.perf_counter()
        missing_count, condition_count = len(gpu.missing), len(gpu.health.conditions)
        for path in sampler.fields:
            _clear(gpu, path)
        is_final, outcome, has_failed = bool(sampler.read(probe)), _PLAIN, False
        if (
            is_final
            or len(gpu.missing) > missing_count
            or len(gpu.health.conditions) > condition_count
        ):
            missing, conditions = (
                gpu.missing[missing_count:],
                gpu.health.conditions[condition_count:],
            )
            has_failed = any(entry.reason in FAILURES for entry in missing)
            retry_at = self._now + RETRY_AFTER_SECONDS if has_failed else None
            outcome = _Outcome(missing, conditions, is_final, retry_at)
            _drop_if_empty(gpu, sampler.fields)
        self._outcomes[sampler.name] = outcome
        totals = self.totals.setdefault(sampler.name, [0, 0.0, 0])
        totals[0] += 1
        totals[1] += time.perf_counter() - began
        totals[2] += has_failed


@functools.lru_cache(maxsize=64)
def _samplers_of(fields: Set[str] | None) -> frozenset[str]:
    """Return the names of the samplers that fill any of these fields. None stands for all."""
    return frozenset(
        sampler.name
        for group in SAMPLERS.values()
        for sampler in group
        if fields is None or not fields.isdisjoint(sampler.fields)
    )


@functools.lru_cache(maxsize=64)
def _field_scopes(names: frozenset[str]) -> dict[int, int]:
    samplers = (each for group in SAMPLERS.values() for each in group if each.name in names)
    return {id_: scope for each in samplers for id_, scope in each.field_values.items()}


def _clear(gpu: Any, path: str) -> None:
    parent, _, name = path.rpartition(".")
    if not parent:
        gpu.ClearField(name)
    elif gpu.HasField(parent):
        getattr(gpu, parent).ClearField(name)


def _drop_if_empty(gpu: Any, paths: Sequence[str]) -> None:
    """Unset each of these paths' parents that has no values left."""
    for parent in {path.rpartition(".")[0] for path in paths} - {""}:
        if not getattr(gpu, parent).ByteSize():
            gpu.ClearField(parent)
