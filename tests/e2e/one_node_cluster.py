"""A Kubernetes cluster of one node, with containerd and a kubelet, inside a box."""

import json
import secrets

from tests.e2e.engines import PAUSE_IMAGE, install_spec, stock_spec
from tests.extender.control_plane import MUTATING_POLICIES
from tests.harness import eventually

# Both addresses are on the box's loopback, so pods reach the API server without kube-proxy.
NODE_IP, SERVICE_IP = "10.99.0.1", "10.96.0.1"
KUBECONFIG, PROGRAMS = "/root/.kube/config", "/opt/source/tests/e2e/programs"
PLUGINS = "/var/lib/kubelet/device-plugins"
# The CA has no key identifiers, like that of an old cluster. Python 3.13 refuses it by default.
CERTIFICATES = f"""
mkdir /pki; cd /pki
new='openssl req -x509 -config /dev/null -newkey rsa:2048 -nodes -addext subjectKeyIdentifier=none'
new="$new -addext authorityKeyIdentifier=none"
$new -subj /CN=ca -keyout ca.key -out ca.pem -addext basicConstraints=critical,CA:TRUE
$new -subj /CN=api -keyout api.key -out api.pem -CA ca.pem -CAkey ca.key \\
    -addext subjectAltName=IP:{SERVICE_IP}
"""
CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
enable_cdi = true
restrict_oom_score_adj = true
disable_apparmor = true
cni.bin_dir = "/usr/lib/cni"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.nvidia.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.nvidia.options.BinaryName = "{PROGRAMS}/nvidia-container-runtime"
"""
NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "ptp",
            "ipam": {
                "type": "host-local",
                "subnet": "10.98.0.0/24",
                "routes": [{"dst": "0.0.0.0/0"}],
            },
        },
        {"type": "portmap", "capabilities": {"portMappings": True}, "snat": False},
    ],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": NODE_IP,
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "evictionHard": {"nodefs.available": "1Mi"},
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,
}
# The kubelet insists on these values. It is shown files that have them, and so changes no setting.
KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


class OneNodeCluster:
    """The running cluster. Its node advertises ten replicas of the box's GPU."""

    def __init__(self, box, images):
        self.box = box
        for address in (NODE_IP, SERVICE_IP):
            box.run("ip", "address", "add", address, "dev", "lo")
        self._start_control_plane()
        self._start_node(images)
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
        self.create(runtime | {"metadata": {"name": "nvidia"}})
        self.wait("node/node1", "condition=Ready")
        self._start_device_plugin()
        self.wait("serviceaccount/default", "create")

    def restart_kubelet(self, *, forget_devices=False):
        """Restart the kubelet and the device plugin. `forget_devices` removes their checkpoint."""
        for name in ("kubelet", "device-plugin"):
            self.box.run(
                "sh", "-c", f"p=$(cat /run/{name}.pid); kill $p; tail --pid=$p -f /dev/null"
            )
        self.box.run("rm", "-rf", PLUGINS if forget_devices else f"{PLUGINS}/kubelet.sock")
        self._start_kubelet()
        self._start_device_plugin()

    def kubectl(self, *arguments, **how):
        return self.box.run("kubectl", *arguments, **how).stdout

    def create(self, item):
        self.kubectl("create", "--filename=-", input=json.dumps(item))

    def items(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))["items"]

    def wait(self, name, condition, *options):
        for each in ("create", condition):
            self.kubectl("wait", name, f"--for={each}", "--timeout=180s", *options)

    def _start_control_plane(self):
        box, token = self.box, secrets.token_hex()
        box.run("sh", "-ec", CERTIFICATES)
        box.write("/pki/tokens", f"{token},admin,1,system:masters")
        server = {"server": f"https://{SERVICE_IP}", "certificate-authority": "/pki/ca.pem"}
        kubeconfig = {
            "clusters": [{"name": "box", "cluster": server}],
            "users": [{"name": "box", "user": {"token": token}}],
            "contexts": [{"name": "box", "context": {"cluster": "box", "user": "box"}}],
            "current-context": "box",
        }
        box.write(KUBECONFIG, json.dumps(kubeconfig), 0o600)
        box.spawn("etcd", "--data-dir=/var/lib/etcd", "--unsafe-no-fsync")
        box.spawn(
            "kube-apiserver",
            *("--etcd-servers=http://127.0.0.1:2379", "--token-auth-file=/pki/tokens"),
            *(
                f"--bind-address={SERVICE_IP}",
                f"--advertise-address={NODE_IP}",
                "--secure-port=443",
            ),
            *("--tls-cert-file=/pki/api.pem", "--tls-private-key-file=/pki/api.key"),
            *("--authorization-mode=RBAC", "--allow-privileged"),
            *("--service-account-issuer=box", "--service-account-key-file=/pki/api.key"),
            "--service-account-signing-key-file=/pki/api.key",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--kubelet-preferred-address-types=InternalIP",
            *MUTATING_POLICIES,
        )
        eventually(lambda: self.kubectl("get", "--raw=/readyz", check=False) == "ok", 180)
        common = (f"--kubeconfig={KUBECONFIG}", "--secure-port=0", "--leader-elect=false")
        box.spawn("kube-scheduler", *common)
        keys = ("--root-ca-file=/pki/ca.pem", "--service-account-private-key-file=/pki/api.key")
        box.spawn("kube-controller-manager", *common, *keys)

    def _start_node(self, images):
        box = self.box
        install_spec(box, stock_spec())
        box.run("rm", "-rf", "/etc/cni/net.d")
        box.write("/etc/cni/net.d/pods.conflist", json.dumps(NETWORK))
        box.write("/etc/containerd/config.toml", CONTAINERD)
        box.spawn("containerd")
        box.run("ctr", "--connect-timeout=60s", "--namespace=k8s.io", "images", "import", images)
        for name, value in KERNEL_SETTINGS.items():
            box.write(f"/run/settings/{name}", f"{value}\n")
            box.run("mount", "--bind", "-o", "ro", f"/run/settings/{name}", f"/proc/sys/{name}")
        box.write("/etc/kubelet.json", json.dumps(KUBELET))
        self._start_kubelet()

    def _start_kubelet(self):
        self._spawn_with_pid_file(
            "kubelet",
            "kubelet",
            *(f"--kubeconfig={KUBECONFIG}", "--config=/etc/kubelet.json", f"--node-ip={NODE_IP}"),
            "--node-labels=nvidia.com/gpu.present=true,nvidia.com/gpu.count=1",
        )

    def _start_device_plugin(self):
        # A kubelet that starts removes the plugins' sockets before it makes its own.
        has_socket = ("test", "-S", f"{PLUGINS}/kubelet.sock")
        eventually(lambda: self.box.run(*has_socket, check=False).returncode == 0, 120)
        command = ("python3", f"{PROGRAMS}/device_plugin.py", self.box.machine.gpus[0].uuid)
        log = self._spawn_with_pid_file("device-plugin", *command)
        eventually(lambda: "Listed" in log.read_text())
        self.wait("node/node1", r"jsonpath={.status.allocatable.nvidia\.com/gpu}=10")

    def _spawn_with_pid_file(self, name, *command):
        return self.box.spawn("sh", "-c", f'echo $$ >/run/{name}.pid; exec "$@"', name, *command)
