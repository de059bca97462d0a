"""The image from deploy/Dockerfile, under Podman."""

import pytest

from tests.cdi.host import mount
from tests.e2e.box import NVML, SONAME
from tests.e2e.engines import IMAGE, PODMAN_CONFIG, install_spec, stock_spec
from tests.harness import eventually

pytestmark = pytest.mark.e2e

RUNSC = '#!/bin/sh\nexec /usr/bin/runsc --ignore-cgroups --network=host "$@"\n'


@pytest.mark.parametrize("runtime", ["/usr/sbin/runc", "/usr/local/bin/runsc"])
def test_the_image_serves_read_only_and_without_capabilities(box, images, runtime):
    box.start().write("/etc/containers/containers.conf", PODMAN_CONFIG)
    box.write("/usr/local/bin/runsc", RUNSC, 0o755)
    spec = stock_spec()
    if "runsc" in runtime:  # This is what `doctor` advises for a release that skips hooks.
        spec["containerEdits"]["mounts"].append(mount(NVML, SONAME))
    install_spec(box, spec)
    box.run("podman", "load", "-i", images)
    podman = ("podman", "--runtime", runtime)
    confined = ("--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges")
    start = (*podman, "run", "--detach", "--network=host", *confined)
    box.run(
        *start,
        "--name=agent",
        "--device=nvidia.com/gpu=0",
        "-v",
        "state:/var/lib/gpustat-svc",
        IMAGE,
    )
    eventually(lambda: "H100" in box.run("gpustat-svc", "show", check=False).stdout, 120)
    assert "STATE_" not in box.run("gpustat-svc", "config").stdout

    box.run(*start, "--name=watch", IMAGE, "watch", "--json")
    eventually(lambda: "H100" in box.run(*podman, "logs", "watch").stdout, 120)
    for name, status in (("watch", 143), ("agent", 0)):  # A kill at the timeout would give 137.
        box.run(*podman, "stop", "--time=20", name)
        assert int(box.run(*podman, "wait", name).stdout) == status
