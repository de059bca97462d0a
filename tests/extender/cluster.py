"""One test's nodes, pods, extender and scheduler, on the shared control plane."""

import json
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from tests.double.machine import MIB, Machine, memory
from tests.extender import objects
from tests.harness import Server, eventually, fetch, free_port
from tests.sharing.kubelet import GPU, Kubelet

PODS = "/api/v1/namespaces/default/pods"
TOTAL_MIB, RESERVED_MIB = 32_607, 520


class FakeNode:
    """A fake machine and kubelet, with a real agent at its own loopback address."""

    def __init__(self, cluster, number, gpu_count, replica_count):
        self.name, self.address = f"node{number}", f"127.0.1.{number}"
        self._cluster = cluster
        self._directory = Path(cluster.enter_context(tempfile.TemporaryDirectory()))
        self.machine = Machine(self._directory / "machine", gpu_count)
        self.set_used_mib(0)
        self.kubelet = cluster.enter_context(closing(Kubelet(self._directory / "kubelet.sock")))
        self.kubelet.advertise(self.machine.gpus, replica_count)

    def start_agent(self, *options, patch=None, **variables):
        self.agent = Server(
            self._directory / "log",
            *("--listen", f"{self.address}:{self._cluster.agent_port}", "--lease-grace", 0),
            *("--host-root", self.machine.directory, "--kubelet-socket", self.kubelet.path),
            *options,
            patch=patch,
            **self.machine.environment | variables,
        )
        self._cluster.callback(self.agent.stop)

    def set_used_mib(self, mib):
        for gpu in self.machine.gpus:
            gpu.memory = memory(TOTAL_MIB * MIB, RESERVED_MIB * MIB, mib * MIB)
        self.machine.save()

    def raise_xid(self, index=0):
        """Raise a fatal XID, once the agent has read the GPUs and so has subscribed to XIDs."""
        eventually(self.agent.fresh)
        self.machine.raise_xid(self.machine.gpus[index], 79)

    def start_pod(self, name, gpu):
        """Act as the kubelet: give a pod a free replica of a GPU, then publish its start time."""
        taken = {id_ for containers in self.kubelet.pods.values() for id_ in containers[0][GPU]}
        free = (id_ for id_ in self.kubelet.allocatable[GPU] if id_ not in taken)
        self.kubelet.place(f"default/{name}", next(id_ for id_ in free if gpu.uuid in id_))
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self._cluster.set_status(name, phase="Running", startTime=now)


class Cluster(ExitStack):
    """The objects and processes of one test. Closing it removes them all."""

    def __init__(self, plane):
        super().__init__()
        self.plane = plane
        self.agent_port = free_port()
        self.extender = None
        self._node_count = 0
        self.callback(plane.clear)

    def add_node(self, gpu_count=1, replica_count=100, *, labelled=True, agent=True):
        self._node_count += 1
        node = FakeNode(self, self._node_count, gpu_count, replica_count)
        if agent:
            node.start_agent()
        label = gpu_count if labelled else None
        body = objects.node(node.name, node.address, gpu_count * replica_count, label)
        self.plane.call("POST", "/api/v1/nodes", body)
        return node

    def add_pods(self, *names, **details):
        return [self.plane.call("POST", PODS, objects.pod(name, **details)) for name in names]

    def delete_pod(self, name):
        self.plane.call("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")

    def set_status(self, name, **status):
        self.plane.call("PATCH", f"{PODS}/{name}/status", {"status": status})

    def start_extender(self, *options, **how):
        """Start an extender, on the previous one's port if this is a restart."""
        port = self.extender.port if self.extender else 0
        agents = f"--agent-port={self.agent_port}"
        self.extender = extender = self.plane.extender(self, *options, agents, port=port, **how)
        self.callback(lambda: _check_log(extender.log.read_text()))

    def start_controller(self, *options, **how):
        """Start a controller, and return its process once it has listed everything."""
        process = self.plane.controller(self, f"--agent-port={self.agent_port}", *options, **how)
        self.callback(lambda: _check_log(process.log.read_text()))
        eventually(lambda: "is running" in process.log.read_text())
        return process

    def start_scheduler(self, **options):
        self.plane.scheduler(self, self.extender and self.extender.port, **options)

    def state(self):
        """Return the node of each bound pod, and the reason and message of each pending pod."""
        bound, waiting = {}, {}
        for pod in self.plane.call("GET", PODS)["items"]:
            if node := pod["spec"].get("nodeName"):
                bound[pod["metadata"]["name"]] = node
            else:
                (condition,) = pod["status"].get("conditions", [{}])
                waiting[pod["metadata"]["name"]] = condition.get("reason"), condition.get("message")
        return bound, waiting

    def evicted(self):
        """Return the names of the terminating pods, which stay because no kubelet stops them."""
        items = (item["metadata"] for item in self.plane.call("GET", PODS)["items"])
        return [item["name"] for item in items if "deletionTimestamp" in item]

    def wait_for(self, bound_count, reason="Unschedulable", message=""):
        """Return `state` once that many pods are bound and the rest are pending as described."""

        def is_reached():
            time.sleep(0.05)  # Faster polling would take CPU time from the scheduler.
            bound, waiting = self.last_state = self.state()
            matches = (actual == reason and message in text for actual, text in waiting.values())
            return len(bound) == bound_count and all(matches)

        try:
            eventually(is_reached)
        finally:
            print(self.last_state)
        return self.last_state

    def post(self, verb, body):
        status, text = fetch(f"http://127.0.0.1:{self.extender.port}/{verb}", body)
        return json.loads(text) | {"status": status}

    def filter(self, *nodes, **details):
        names = [node.name for node in nodes]
        return self.post("filter", {"Pod": objects.pod("new", **details), "NodeNames": names})

    def bind(self, pod, node):
        metadata = pod["metadata"]
        body = {"PodName": metadata["name"], "PodNamespace": "default", "PodUID": metadata["uid"]}
        return self.post("bind", body | {"Node": node.name})["Error"]


def _check_log(log):
    print(log[-5000:], file=sys.stderr)  # Shown if the test failed.
    assert "Traceback" not in log
