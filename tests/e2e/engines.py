"""Sets up a box's container engines: a CDI spec like NVIDIA's, and images that need no registry."""

import json

from tests.cdi.host import LIB, hook, mount
from tests.e2e.box import NVML

IMAGE = "docker.io/library/gpustat-svc:0.3.0"
SCHEDULER_IMAGE, PAUSE_IMAGE = "localhost/kube-scheduler:1", "localhost/pause:1"
BASE_IMAGE = "docker.io/library/python:3.13-slim"
# Podman's default limits are higher than a process without CAP_SYS_RESOURCE may set.
LIMITS = ("nofile=4096:4096", "nproc=4096:4096")
PODMAN_CONFIG = f"""
[containers]
default_ulimits = {json.dumps(LIMITS)}
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
"""


def stock_spec():
    """Return a spec for the box's GPU. It also passes on what the double needs."""
    paths = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-uvm")
    # runsc 20240729.0 crashes on a node without a mode.
    gpu, *shared = ({"path": path, "fileMode": 0o666} for path in paths)
    return {
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": [{"name": n, "containerEdits": {"deviceNodes": [gpu]}} for n in ("0", "all")],
        "containerEdits": {
            "env": ["NVML_DOUBLE=/machine"],
            "deviceNodes": shared,
            "mounts": [mount(NVML), mount("/machine")],
            "hooks": [hook("update-ldcache", "--folder", LIB)],
        },
    }


def install_spec(box, spec):
    box.run("install", "/opt/source/tests/e2e/programs/nvidia-cdi-hook", "/usr/bin")
    box.write("/var/run/cdi/nvidia.yaml", json.dumps(spec))


def build_images(box):
    """Build deploy/Dockerfile unchanged, and a cluster's two other images. Return their archive."""
    box.write("/etc/containers/containers.conf", PODMAN_CONFIG)
    variables = ("PATH=/usr/sbin:/usr/bin", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels")
    changes = [f"--change=ENV {variable}" for variable in variables]
    box.run("podman", "import", *changes, "/downloads/base.tar", BASE_IMAGE)
    build = ["podman", "build", "--pull=never", "--network=host"]
    build += [f"--ulimit={limit}" for limit in LIMITS]
    dockerfile = "--file=/opt/source/deploy/Dockerfile"
    box.run(*build, "--volume=/downloads/wheels:/wheels:ro", dockerfile, "-t", IMAGE, "/opt/source")
    scheduler = f"FROM {BASE_IMAGE}\nCOPY kube-scheduler /usr/bin/"
    box.run(*build, "--file=-", "-t", SCHEDULER_IMAGE, "/downloads/tools/bin", input=scheduler)
    pause = 'FROM scratch\nCOPY catatonit /\nENTRYPOINT ["/catatonit", "-P"]'
    box.run(*build, "--file=-", "-t", PAUSE_IMAGE, "/usr/bin", input=pause)
    archive = "/opt/images.tar"
    box.run("podman", "save", "-m", "-o", archive, IMAGE, SCHEDULER_IMAGE, PAUSE_IMAGE)
    return archive
