"""Measures the time to load a CDI spec, to refuse a hostile one, and to notice a change."""

import json
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import yaml

from benchmarks.figures import ROUNDS, Figure
from benchmarks.peers import latency
from benchmarks.rig import Rig
from gpustat_svc.agent.cdi.registry import parse
from tests.cdi.host import LIB, mount
from tests.harness import eventually

SPEC_BYTES = 150_000
# The first two are as large as a file may be. The third would expand to far more.
HOSTILE_SPECS = {
    "8 MiB of values": b"[" + b"a," * ((4 << 20) - 1) + b"]",
    "8 MiB of nesting": b"- " * (4 << 20),
    "aliases": b"a0: &a0 x\n"
    + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60)).encode(),
}


def specs(rig: Rig) -> Iterator[Figure]:
    spec = _large_spec()
    for name, text in (("YAML", yaml.safe_dump(spec)), ("JSON", json.dumps(spec, indent=1))):
        assert len(text) >= SPEC_BYTES
        assert not parse(text.encode()).error
        milliseconds = 1000 * latency(partial(parse, text.encode()), ROUNDS)
        yield Figure(f"Loading a {len(text) // 1000} kB spec in {name}", milliseconds, " ms", 200)

    times = {name: latency(partial(parse, data), 1) for name, data in HOSTILE_SPECS.items()}
    assert all("limit" in parse(data).error for data in HOSTILE_SPECS.values())
    worst = max(times, key=times.__getitem__)
    yield Figure("Refusing the worst of three hostile specs", times[worst], " s", 2, detail=worst)

    directory = rig.new_path()
    directory.mkdir()
    client = rig.serve(rig.machine(), "--cdi-spec-dir", directory).client
    delays = []
    for number in range(ROUNDS):
        spec["kind"] = f"example.com/gpu{number}"
        (directory / "spec.yaml").write_text(yaml.safe_dump(spec))
        started = time.monotonic()
        eventually(lambda: [s.kind for s in client.config().cdi.specs] == [spec["kind"]])
        delays.append(time.monotonic() - started)
    detail = f"GetConfig then takes {1000 * latency(client.config, 200):.2f} ms"
    yield Figure("A change to that spec shows in GetConfig", max(delays), " s", 2, detail=detail)


def _large_spec() -> dict[str, Any]:
    mounts = [mount(f"{LIB}/libnvidia-part{number}.so.580.95.05") for number in range(830)]
    device = {"name": "all", "containerEdits": {"mounts": mounts}}
    return {"cdiVersion": "0.5.0", "kind": "example.com/gpu", "devices": [device]}
