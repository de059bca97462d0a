"""deploy/gpustat-svc.service and the docs' drop-ins, under systemd."""

import re

import pytest

from tests.double.machine import Error
from tests.e2e.box import HERE
from tests.harness import eventually

pytestmark = pytest.mark.e2e

UNIT = "gpustat-svc"
# Only this target and the journal start, so none of the units that act on the kernel do.
BOOT = """
printf '[Unit]\\nWants=systemd-journald.service\\n' >/etc/systemd/system/box.target
for target in sysinit basic; do printf '[Unit]\\n' >/etc/systemd/system/$target.target; done
rm -r /usr/lib/systemd/system/*.wants /etc/systemd/system/*.wants
exec /usr/lib/systemd/systemd --unit=box.target
"""


@pytest.fixture
def node(box):
    box.start("sh", "-ec", BOOT, cgroup_version=2)
    eventually(lambda: box.run("systemctl", "is-active", "box.target", check=False).returncode == 0)
    box.run("cp", f"/opt/source/deploy/{UNIT}.service", "/etc/systemd/system")
    configure(box)
    yield box
    print(journal(box))  # This is shown if the test fails.


def configure(node, *variables, drop_in=""):
    node.write(f"/etc/default/{UNIT}", "\n".join(["NVML_DOUBLE=/machine", *variables]))
    node.write(f"/etc/systemd/system/{UNIT}.service.d/override.conf", drop_in)
    node.run("systemctl", "daemon-reload")


def documented(heading):
    text = (HERE.parents[1] / "docs/operations.md").read_text()
    return re.search(rf"### {heading}\n.*?```ini\n(.*?)```", text, re.DOTALL)[1]


def journal(node):
    return node.run("journalctl", "--unit", UNIT).stdout


def test_start_returns_once_it_serves_and_a_fault_outlasts_a_restart(node):
    connect = "exec 3<>/dev/tcp/127.0.0.1/50051"
    node.run("bash", "-ec", f"systemctl start {UNIT}; {connect}; gpustat-svc show")
    node.machine.raise_xid(node.machine.gpus[0], 79)
    eventually(lambda: "XID_79" in node.run("gpustat-svc", "show").stdout)
    node.run("systemctl", "restart", UNIT)
    assert "XID_79" in node.run("gpustat-svc", "show").stdout
    node.run("gpustat-svc", "clear-faults", "0")
    eventually(lambda: " healthy" in node.run("gpustat-svc", "show").stdout)


def test_start_fails_if_it_cannot_serve(node):
    configure(node, "GPUSTAT_LISTEN=unix:/absent/socket")
    assert node.run("systemctl", "start", UNIT, check=False).returncode
    eventually(lambda: "Cannot listen on unix:/absent/socket" in journal(node))


@pytest.mark.parametrize(
    ("rule", "error"),
    [("", "No such device"), ("DeviceAllow=char-nvidia* rw", "Operation not permitted")],
    ids=["as shipped", "with DeviceAllow"],
)
def test_it_recovers_when_the_driver_comes_late(node, rule, error):
    # The double opens no device, so this shows whether the unit would be allowed to.
    configure(node, drop_in=f"[Service]\nExecReload=-/bin/cat /dev/nvidiactl\n{rule}\n")
    node.machine.break_calls(Error.DRIVER_NOT_LOADED)
    node.run("systemctl", "start", UNIT)
    assert "DRIVER_NOT_LOADED" in node.run("gpustat-svc", "show", check=False).stderr
    node.machine.repair()
    eventually(lambda: "H100" in node.run("gpustat-svc", "show", check=False).stdout)
    node.run("systemctl", "reload", UNIT)
    eventually(lambda: f"/dev/nvidiactl: {error}" in journal(node))


def test_a_lab_node_with_tls_as_documented(node):
    node.run("/opt/source/deploy/make-certificates.sh", "/etc/gpustat-svc", "127.0.0.2")
    node.run(
        "sh", "-c", "cd /etc/gpustat-svc; mv 127.0.0.2.pem node.pem; mv 127.0.0.2.key node.key"
    )
    configure(
        node, "GPUSTAT_LISTEN_READ_ONLY=127.0.0.2:50051", drop_in=documented("TLS under systemd")
    )
    node.run("systemctl", "start", UNIT)
    files = {"ca": "ca.pem", "cert": "client.pem", "key": "client.key"}
    tls = [f"--tls-{option}=/etc/gpustat-svc/{file}" for option, file in files.items()]
    assert "H100" in node.run("gpustat-svc", "show", "--server=127.0.0.2", *tls).stdout
    assert node.run("gpustat-svc", "show", "--server=127.0.0.2", check=False).returncode == 3
    remote = node.run("gpustat-svc", "run", "--server=127.0.0.2", *tls, "true", check=False)
    assert "READ_ONLY" in remote.stderr
    node.run("gpustat-svc", "run", *tls, "true")


def test_a_socket_for_one_group_as_documented(node):
    node.run("groupadd", "gpu-users")
    configure(node, drop_in=documented("A socket for one group"))
    node.run("systemctl", "start", UNIT)

    def show(groups):
        user = ("setpriv", "--reuid=4242", "--regid=4242", groups)
        return node.run(
            *user, "gpustat-svc", "show", "--server=unix:/run/gpustat/gpustat.sock", check=False
        )

    assert "H100" in show("--groups=gpu-users").stdout
    assert "Permission denied" in show("--clear-groups").stderr
