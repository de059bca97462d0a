"""Changes to a `CdiHost` and its machine that the tests of several modules make."""

from tests.cdi.host import hook, mount, nodes
from tests.double.machine import Mig, uuid_of


def mig_turned_on(host, machine):
    machine.gpus[0].enable_mig({0: Mig(uuid_of(0, "MIG"))})


def wsl(host, machine):
    store = "/usr/lib/wsl/drivers/nv_dispi.inf_amd64_1"
    host.write(f"{store}/libnvidia-ml.so.1", "ELF")
    host.add_node("/dev/dxg", 10, 127)
    host.spec["devices"] = [{"name": "all", "containerEdits": nodes("/dev/dxg")}]
    mounts, hooks = (
        [mount(f"{store}/libnvidia-ml.so.1")],
        [hook("update-ldcache", "--folder", store)],
    )
    host.spec["containerEdits"] = {"mounts": mounts, "hooks": hooks}
