"""With the double loaded from a real machine's capture, snapshots must match nvidia-smi."""

from xml.etree import ElementTree

import pytest

from tests import smi
from tests.double import captures
from tests.harness import missing, run

# A few figures of each capture are written out, so that a parser which finds nothing cannot pass.
CAPTURES = {
    "h100-x8": (8, {"name": "NVIDIA H100 80GB HBM3", "power.limit_watts": 700}),
    "a100-40gb": (1, {"mig_enabled": False, "pcie.lane_count": 16, "thermal.fan_percent": None}),
    "a100-80gb-mig": (1, {"memory": (81920, 869, 50, 80999), "utilization.gpu_percent": None}),
    "rtx4000-ada-procs": (1, {"thermal.memory_celsius": None, "mig_enabled": None}),
    "t4-procs": (1, {"memory": (15360, 388, 1032, 13939), "errors.ecc_corrected_count": 0}),
    "grid-p4-vgpu-windows": (1, {"minor_number": None, "clocks.sm_mhz": 0}),
    "quadro-p400-old": (
        1,
        {"memory": (1998, None, 0, 1998), "clocks.throttle_reasons": {"gpu_idle"}},
    ),
}
# The others have a CUDA process, programs of Windows that cannot be told from one, or MIG enabled.
IDLE = {"h100-x8", "a100-40gb", "quadro-p400-old"}


@pytest.mark.parametrize("name", CAPTURES)
def test_a_snapshot_matches_the_capture(corpus, machine, serve, name):
    capture = ElementTree.parse(corpus / "nvidia-smi" / f"{name}.xml").getroot()
    captures.load(machine, capture)
    server = serve()
    snapshot = server.fresh()

    assert snapshot.driver_version == capture.findtext("driver_version")
    assert snapshot.cuda_version == capture.findtext("cuda_version")
    figures = [smi.served(gpu) for gpu in snapshot.gpus]
    assert figures == [smi.reported(element) for element in capture.iterfind("gpu")]
    count, known = CAPTURES[name]
    assert len(figures) == count
    assert {path: figures[0][path] for path in known} == known
    for gpu, served in zip(snapshot.gpus, figures, strict=True):
        assert {path for path, value in served.items() if value is None} <= missing(gpu).keys()

    assert {gpu.sharing.idle for gpu in snapshot.gpus} == {name in IDLE}

    table = run("show", "--server", server.address).stdout
    assert table.count(figures[0]["name"].removeprefix("NVIDIA ")) == count
