"""A real etcd, kube-apiserver and kube-scheduler on loopback. No other cluster is contacted."""

import json
import re
import secrets
import ssl
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPSConnection
from itertools import count
from pathlib import Path

import trustme
import yaml

from tests.harness import TIMEOUT_SECONDS, environment, eventually, fetch, free_port
from tests.launcher import launch

PROGRAMS = (
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubectl",
    "helm",
)
CHART = Path(__file__).parents[2] / "deploy/helm/gpustat-svc"
NAMESPACE = "gpu"
SLICES = "/apis/resource.k8s.io/v1/resourceslices"
RULES = "/apis/resource.k8s.io/v1alpha3/devicetaintrules"
WITH_SCHEDULER = ("--set", "scheduler.enabled=true,scheduler.image=kube-scheduler")
WITH_CONTROLLER = (
    *("--set", "controller.enabled=true,controller.taintDevices=true"),
    *("--set", "controller.taintNodes=true,controller.advertiseMemory=true"),
)
DRA_GATES = "--feature-gates=DRAConsumableCapacity=true,DRADeviceTaints=true"
DRA_VERSIONS = "--runtime-config=resource.k8s.io/v1alpha3=true"
MUTATING_POLICIES = (
    "--feature-gates=MutatingAdmissionPolicy=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
)
# Lines of the token file. All but the first get only the permissions in the chart.
USERS = {
    "admin": "admin,1,system:masters",
    "extender": "extender,2",
    "scheduler": f"system:serviceaccount:{NAMESPACE}:gpustat-scheduler,3",
    "controller": f"system:serviceaccount:{NAMESPACE}:gpustat-controller,4",
}
# Go programs spend much of their start collecting garbage. This trades memory for that CPU time.
GO_SETTINGS = {"GOGC": "400"}


def run_tool(program, *arguments, home):
    """Return the output of helm or kubectl. `home` keeps it from finding the user's own cluster."""
    variables = environment(HOME=str(home), **GO_SETTINGS)
    command = [program, *map(str, arguments)]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


class ControlPlane(ExitStack):
    """etcd and kube-apiserver, with the chart installed. Closing it stops every process."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self._numbers = count()
        self._tokens = {user: secrets.token_hex() for user in USERS}

    def start(self):
        directory, authority = self.directory, trustme.CA()
        authority.cert_pem.write_to_path(directory / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            pem := directory / "server.pem"
        )
        self._tls = ssl.create_default_context(cafile=directory / "ca.pem")
        (directory / "tokens").write_text("".join(f"{self._tokens[u]},{USERS[u]}\n" for u in USERS))
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.spawn(
            "etcd",
            f"--data-dir={directory}/etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
            "--unsafe-no-fsync",
        )
        self.url = f"https://127.0.0.1:{(port := free_port())}"
        self._api_server_command = [
            "kube-apiserver",
            f"--etcd-servers={clients}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--tls-cert-file={pem}",
            f"--tls-private-key-file={pem}",
            f"--token-auth-file={directory}/tokens",
            "--anonymous-auth=false",
            "--allow-privileged",
            "--authorization-mode=RBAC",
            "--enable-priority-and-fairness=false",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={pem}",
            f"--service-account-signing-key-file={pem}",
            "--service-cluster-ip-range=10.96.0.0/24",
            # These plugins need kube-controller-manager to admit pods and to untaint nodes.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        ]
        self.start_api_server()
        self.install()
        binding = {
            "metadata": {"name": "extender"},
            "roleRef": {"kind": "ClusterRole", "name": f"{NAMESPACE}-gpustat-extender"},
            "subjects": [{"kind": "User", "name": "extender"}],
        }
        self.call("POST", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding)
        priority = {"metadata": {"name": "high"}, "value": 1000}
        self.call("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority)
        return self

    def install(self, *options):
        """Install the chart, or upgrade it to these options, with everything turned on."""
        install = ("upgrade", "--install", "gpustat", CHART, "--create-namespace")
        self.helm(*install, *WITH_SCHEDULER, *WITH_CONTROLLER, *options)

    def start_api_server(self, *, with_dra=True):
        dra = (DRA_GATES, DRA_VERSIONS) if with_dra else ()
        self.api_server = self.spawn(*self._api_server_command, *MUTATING_POLICIES, *dra)

        def is_ready():
            assert self.api_server.poll() is None, self.api_server.log.read_text()[-2000:]
            with suppress(OSError, AssertionError):
                return all(self.call("GET", p) for p in ("/readyz", "/api/v1/namespaces/default"))
            time.sleep(0.1)  # Each try costs the starting server a TLS handshake.
            return False

        eventually(is_ready, 3 * TIMEOUT_SECONDS)

    def spawn(self, program, *arguments, cleanup=None):
        return self._launch(program, arguments, cleanup, command=[program])

    def _launch(self, name, arguments, cleanup, **how):
        log = self.directory / f"{name}{next(self._numbers)}.log"
        process = launch(arguments, env=environment(**GO_SETTINGS), stdout=log, stderr=log, **how)
        process.log = log
        (cleanup or self).callback(lambda: (process.kill(), process.wait()))
        return process

    def kubeconfig(self, user):
        """Write a kubeconfig for one of `USERS`, and return its path."""
        cluster = {"server": self.url, "certificate-authority": str(self.directory / "ca.pem")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": self._tokens[user]}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "current-context": "test",
        }
        (path := self.directory / f"{user}.kubeconfig").write_text(yaml.safe_dump(config))
        return path

    def call(self, method, path, body=None):
        """Return the body of an API call as the administrator, which must succeed."""
        text = self._request(method, path, body)
        return json.loads(text) if text.startswith("{") else text

    def history(self, path, item):
        """Return every later version of an object in the collection at `path`. It takes 1 s."""
        name, version = item["metadata"]["name"], item["metadata"]["resourceVersion"]
        query = f"watch=1&timeoutSeconds=1&resourceVersion={version}&fieldSelector=metadata.name="
        lines = self._request("GET", f"{path}?{query}{name}").splitlines()
        return [json.loads(line)["object"] for line in lines]

    def _request(self, method, path, body=None):
        status, text = self.send(method, path, body)
        assert status < 300, text
        return text

    def send(self, method, path, body=None):
        """Return the status and text of an API call as the administrator."""
        headers = self._headers(method)
        return fetch(self.url + path, body, method=method, headers=headers, tls=self._tls)

    def write_all(self, calls):
        """Make calls that must succeed on one connection, which is quicker than `call` for many."""
        host = self.url.removeprefix("https://")
        with closing(HTTPSConnection(host, context=self._tls)) as connection:
            for method, path, body in calls:
                connection.request(method, path, json.dumps(body).encode(), self._headers(method))
                response = connection.getresponse()
                text = response.read()
                assert response.status < 300, text

    def _headers(self, method):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        return {
            "Authorization": f"Bearer {self._tokens['admin']}",
            "Content-Type": f"application/{kind}",
        }

    def kubectl(self, *arguments):
        return self._run("kubectl", f"--cache-dir={self.directory}/cache", *arguments)

    def helm(self, *arguments):
        return self._run("helm", f"--namespace={NAMESPACE}", *arguments)

    def _run(self, program, *arguments):
        kubeconfig = f"--kubeconfig={self.kubeconfig('admin')}"
        return run_tool(program, kubeconfig, *arguments, home=self.directory)

    def extender(self, cleanup, *arguments, port=0, **how):
        """Start an extender that `cleanup` stops, and return its process once it listens."""
        options = (
            f"--kubeconfig={self.kubeconfig('extender')}",
            *arguments,
            f"--listen=127.0.0.1:{port}",
        )
        process = self._launch("extender", ["extender", *options], cleanup, **how)

        def listening():
            assert process.poll() is None, process.log.read_text()
            return re.search(r"is listening on 127.0.0.1:(\d+)", process.log.read_text())

        process.port = int(eventually(listening, 3 * TIMEOUT_SECONDS)[1])
        return process

    def controller(self, cleanup, *arguments, **how):
        """Start a controller that has only the chart's roles, and that `cleanup` stops."""
        options = (f"--kubeconfig={self.kubeconfig('controller')}", *arguments)
        return self._launch("controller", ["controller", *options], cleanup, **how)

    def stock_components(self, cleanup):
        """Start the default scheduler, and the controllers for claims and for garbage."""
        self.start_stock("kube-scheduler", cleanup)
        controllers = "--controllers=resourceclaim-controller,garbage-collector-controller"
        self.start_stock("kube-controller-manager", cleanup, controllers)

    def start_stock(self, program, cleanup, *arguments):
        """Start kube-scheduler or kube-controller-manager with its default configuration."""
        common = (f"--kubeconfig={self.kubeconfig('admin')}", "--secure-port=0", DRA_GATES)
        self.spawn(program, *common, "--leader-elect=false", *arguments, cleanup=cleanup)

    def scheduler(self, cleanup, extender_port, *, slow_bindings=False):
        """Start kube-scheduler with the chart's config, but with no extender if the port is None.

        `slow_bindings` rate-limits the scheduler's API calls. Its view then lags behind filtering,
        which exposes an extender that does not check again in bind. It adds 2 s to the start.
        """
        path = f"/api/v1/namespaces/{NAMESPACE}/configmaps/gpustat-scheduler"
        config = yaml.safe_load(self.call("GET", path)["data"]["config.yaml"])
        kubeconfig = str(self.kubeconfig("scheduler"))
        config["clientConnection"] = {"kubeconfig": kubeconfig}
        if slow_bindings:
            config["clientConnection"] |= {"qps": 10, "burst": 1}
        config["podMaxBackoffSeconds"] = 1
        config["extenders"][0]["urlPrefix"] = f"http://127.0.0.1:{extender_port}"
        if not extender_port:
            del config["extenders"]
        (file := self.directory / "scheduler.yaml").write_text(yaml.safe_dump(config))
        return self.spawn("kube-scheduler", "--secure-port=0", f"--config={file}", cleanup=cleanup)

    def clear(self):
        """Delete what a test may leave."""
        self.call("DELETE", "/api/v1/namespaces/default/pods?gracePeriodSeconds=0")
        for path in ("/api/v1/nodes", "/api/v1/namespaces/default/events", SLICES, RULES):
            self.call("DELETE", path)
        self.call("DELETE", f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases")
