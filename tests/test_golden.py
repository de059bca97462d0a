"""Compares the output of `show` and `config` on one varied machine with the files in golden/.

Run it with GPUSTAT_TEST_UPDATE=1 to regenerate those files.
"""

import json
import os
import re
from pathlib import Path

from tests.double.machine import GIB, Error, Mig, memory, uuid_of
from tests.harness import eventually, run

GOLDEN = Path(__file__).parent / "golden"
# These patterns match what differs between runs, and each has its placeholder.
VOLATILE = [
    (r"\d{4}-\d\d-\d\d[ T][\d:]+(\.\d+)?Z?", "TIME"),
    (r'"sequence": "\d+"', '"sequence": "N"'),
    (r'(?<="hostname": ")[^"]*|^\S+(?=  driver)', "HOST"),
    (r"127\.0\.0\.1:\d+", "ADDRESS"),
    (r'(?<="boot_id": ")[^"]*', "BOOT"),
    (r'/[^\s"]+/machine/state', "STATE_DIR"),
]


def test_show_and_config_match_the_golden_files(machine, serve):
    busy, _hidden, mig_gpu, lost = machine.gpus
    busy.memory, busy.utilization, busy.throttle_mask = memory(used=60 * GIB), (97, 55), 0x24
    busy.encoder, busy.decoder, busy.fan, busy.ecc_corrected = (3, 0), (4, 0), 66, 7
    busy.compute_mode = 3
    machine.add_process(busy, "train", used=60 * GIB, sm_percent=96)
    mig_gpu.enable_mig({2: Mig(uuid_of(2, "MIG"), (9, 0), memory=memory(10 * GIB, 0, 4 * GIB))})
    mig_gpu.memory = Error.NO_PERMISSION
    machine.add_process(mig_gpu.mig_slots[2], "infer", used=4 * GIB)
    server = serve(CUDA_VISIBLE_DEVICES="3,0,x,2", NVIDIA_VISIBLE_DEVICES="all")
    server.fresh()
    machine.break_calls(Error.GPU_IS_LOST, lost)
    machine.raise_xid(lost, 79)
    eventually(lambda: server.fresh().gpus[2].health.recent_xids)
    eventually(lambda: server.fresh().gpus[0].processes[0].name)

    for command in ("show", "config"):
        text = run(command, "--server", server.address).stdout
        data = json.loads(run(command, "--json", "--server", server.address).stdout)
        for suffix, output in (("txt", text), ("json", json.dumps(data, indent=1) + "\n")):
            for pattern, placeholder in VOLATILE:
                output = re.sub(pattern, placeholder, output)
            path = GOLDEN / f"{command}.{suffix}"
            if os.environ.get("GPUSTAT_TEST_UPDATE"):
                path.write_text(output)
            assert output == path.read_text()
