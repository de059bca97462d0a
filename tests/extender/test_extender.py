"""The extender's verbs, called as the scheduler would, against a real API server."""

import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import yaml

from tests.capacity.holders import Holders
from tests.double.machine import GIB, Error
from tests.extender import objects, patches
from tests.extender.cluster import PODS
from tests.harness import eventually, free_port, refused, run

pytestmark = [pytest.mark.xdist_group("control plane"), pytest.mark.timeout(180)]


def rejection(cluster, node, **pod):
    """Return the reason why /filter rejects a node, or an empty string if the node passes."""
    reply = cluster.filter(node, **pod)
    return (reply["FailedNodes"] | reply["FailedAndUnresolvableNodes"]).get(node.name, "")


def test_concurrent_bindings_do_not_over_commit(cluster):
    node = cluster.add_node()
    pods = cluster.add_pods(*(f"pod{number}" for number in range(12)))
    cluster.start_extender()
    with ThreadPoolExecutor(len(pods)) as pool:
        errors = list(pool.map(lambda pod: cluster.bind(pod, node), pods))
    assert errors.count("") == len(cluster.state()[0]) == 4
    assert cluster.bind(pods[errors.index("")], node) == ""  # Repeating a call succeeds.
    eventually(lambda: not cluster.filter(node)["Error"])
    assert "declared by other pods" in rejection(cluster, node)


def test_bind_checks_current_state_instead_of_the_cache(cluster):
    node = cluster.add_node()
    (pod,) = cluster.add_pods("new")
    cluster.start_extender(patch=patches.freeze_cached_state)
    eventually(lambda: cluster.filter(node)["NodeNames"])
    cluster.add_pods("unseen", memory="30000", nodeName=node.name)
    assert cluster.filter(node)["NodeNames"]
    assert "declared by other pods" in cluster.bind(pod, node)
    cluster.delete_pod("unseen")
    node.set_used_mib(30_000)
    assert "in use or leased" in cluster.bind(pod, node)
    node.set_used_mib(0)
    cluster.delete_pod("new")
    assert "not found" in cluster.bind(pod, node)
    cluster.add_pods("new")
    assert "replaced" in cluster.bind(pod, node)
    assert cluster.state()[0] == {}


def test_a_binding_whose_outcome_is_unknown_stays_charged(cluster):
    node, other = cluster.add_node(), cluster.add_node()
    lost, second = cluster.add_pods("lost", "second", memory="20000")
    cluster.start_extender(patch=partial(patches.time_out_binding, "lost", "node1"))
    assert cluster.bind(lost, node) == cluster.bind(lost, node) == "timed out"
    assert "declared by other pods" in cluster.bind(second, node)
    assert cluster.filter(node, memory="20000")["Error"]  # The charge can expire with no event.
    assert cluster.bind(lost, other) == ""
    eventually(lambda: cluster.bind(second, node) == "")


def test_a_binding_does_not_apply_to_a_new_pod_of_the_same_name(cluster):
    node = cluster.add_node(1, 1, agent=False)
    (pod,) = cluster.add_pods("new")
    cluster.start_extender(patch=partial(patches.always_get_pod, pod))
    cluster.delete_pod("new")
    cluster.add_pods("new")
    assert "UID" in cluster.bind(pod, node)


def test_filter_waits_for_a_deletion_that_its_watch_has_not_shown(cluster):
    node, unshared = cluster.add_node(), cluster.add_node(1, 1, agent=False)
    cluster.add_pods("old", memory="30000", nodeName=node.name)
    cluster.start_extender(patch=patches.delay_watch_events)
    # With a second node that passes, this call does not wait for the watch.
    eventually(lambda: "declared" in cluster.filter(node, unshared)["FailedNodes"][node.name])
    cluster.delete_pod("old")
    assert not rejection(cluster, node)


def test_pods_on_later_list_pages_and_huge_watch_events_are_charged(cluster):
    node = cluster.add_node()
    cluster.add_pods("a", "b", "c", nodeName=node.name)
    cluster.start_extender(patch=patches.use_small_pages)
    eventually(lambda: "has 8087Mi" in rejection(cluster, node, memory="30000"))
    huge = objects.pod("huge", nodeName=node.name)
    # Go escapes each "<" as six bytes, which makes a watch event of over 5 MB.
    huge["spec"]["containers"][0]["args"] = ["<" * 900_000]
    cluster.plane.call("POST", PODS, huge)
    eventually(lambda: "has 87Mi" in rejection(cluster, node))


def test_a_node_is_rejected_if_its_agents_readings_are_stale(cluster):
    node = cluster.add_node()
    (pod,) = cluster.add_pods("new")
    cluster.start_extender(patch=patches.set_clock_ahead)
    assert "or its clock is wrong" in cluster.bind(pod, node)


def test_the_token_is_reloaded_after_a_401(cluster, tmp_path):
    node = cluster.add_node(1, 1, agent=False)
    (pod,) = cluster.add_pods("new")
    config = yaml.safe_load(cluster.plane.kubeconfig("extender").read_text())
    (token := tmp_path / "token").write_text(config["users"][0]["user"]["token"] + "\n")
    config["users"][0]["user"] = {"tokenFile": str(token)}
    (path := tmp_path / "config").write_text(yaml.safe_dump(config))
    cluster.start_extender(f"--kubeconfig={path}", patch=patches.expire_token_once)
    assert "Unauthorized" in cluster.bind(pod, node)
    assert cluster.bind(pod, node) == ""


def test_a_shared_node_is_rejected_for_each_kind_of_agent_failure(cluster):
    node = cluster.add_node(2, labelled=False, agent=False)
    cluster.start_extender(patch=patches.detect_stale_agents_quickly)
    (pod,) = cluster.add_pods("new")

    def wait_for_rejection(words):
        eventually(lambda: words in rejection(cluster, node))
        assert words in cluster.filter(node)["Error"]

    wait_for_rejection("cannot be reached")
    assert "cannot be reached" in cluster.bind(pod, node)
    node.start_agent(CUDA_VISIBLE_DEVICES="0")
    wait_for_rejection("does not show every GPU")
    node.agent.stop()
    node.start_agent("--simulate")
    wait_for_rejection("is simulated")
    node.agent.stop()
    node.start_agent()
    eventually(lambda: not rejection(cluster, node))
    with node.machine.broken(Error.GPU_IS_LOST, node.machine.gpus[1]):
        wait_for_rejection("unhealthy or cannot be read (GPU 1)")
    run("cordon", 0, **node.machine.environment)
    wait_for_rejection("unhealthy or cannot be read (GPU 0)")
    run("uncordon", 0, **node.machine.environment)
    with node.machine.broken(Error.GPU_IS_LOST):
        wait_for_rejection("cannot read the driver")
    node.agent.process.send_signal(signal.SIGSTOP)
    try:
        wait_for_rejection("out of date")
    finally:
        node.agent.process.send_signal(signal.SIGCONT)
    eventually(lambda: not rejection(cluster, node))


def test_options_allow_a_simulated_agent_and_a_default_size(cluster):
    node = cluster.add_node(agent=False)
    node.start_agent("--simulate")
    cluster.start_extender("--allow-simulated", "--default-gpu-memory", "12288")
    eventually(lambda: not rejection(cluster, node, memory="1Gi"))
    assert "could need 12288Mi" in rejection(cluster, node, memory=None)
    assert "'0' is not a size" in rejection(cluster, node, memory="0")


def test_requests_with_whole_objects_work_and_malformed_requests_get_400(cluster):
    shared, plain = cluster.add_node(), cluster.add_node(1, 1, agent=False)
    cluster.start_extender()
    items = cluster.plane.call("GET", "/api/v1/nodes")["items"]
    body = {"pod": objects.pod("new", "40Gi"), "nodes": {"items": items}, "nodenames": None}
    reply = eventually(
        lambda: (r := cluster.post("filter", body))["FailedAndUnresolvableNodes"] and r
    )
    assert [item["metadata"]["name"] for item in reply["Nodes"]["items"]] == [plain.name]
    assert "too small" in reply["FailedAndUnresolvableNodes"][shared.name]
    assert not reply["Error"]
    plans = {name: {"Pods": [{"metadata": {"uid": "x"}}]} for name in (shared.name, plain.name)}
    reply = cluster.post("preempt", {"Pod": body["pod"], "NodeNameToVictims": plans})
    assert reply["NodeNameToMetaVictims"] == {plain.name: {"Pods": [{"UID": "x"}]}}
    for verb, bad in (("filter", []), ("preempt", {"Pod": None}), ("bind", {"PodName": 1})):
        reply = cluster.post(verb, bad)
        assert (reply["status"], reply["Error"][:26]) == (400, "the request is not a valid")


def test_the_cache_catches_up_after_an_api_server_restart(cluster):
    node = cluster.add_node()
    cluster.add_pods("old", memory="30000", nodeName=node.name)
    cluster.start_extender(patch=patches.retry_watches_quickly)
    eventually(lambda: "declared" in rejection(cluster, node))
    assert not cluster.filter(node)["Error"]
    cluster.plane.api_server.kill()
    try:
        eventually(lambda: cluster.filter(node)["Error"])  # The cache may now miss a deletion.
        cluster.extender.send_signal(signal.SIGSTOP)
    finally:
        cluster.plane.start_api_server()
    cluster.delete_pod("old")
    cluster.extender.send_signal(signal.SIGCONT)
    eventually(lambda: not rejection(cluster, node))
    cluster.plane.call("DELETE", f"/api/v1/nodes/{node.name}")
    eventually(lambda: "not yet been seen" in rejection(cluster, node))


def test_startup_errors_name_their_cause(control_plane, tmp_path):
    def fails(*options, status=2):
        return refused("extender", "--listen", "127.0.0.1:0", *options, status=status)

    good = control_plane.kubeconfig("extender").read_text()
    assert "give --kubeconfig" in fails()
    path = tmp_path / "config"
    assert "No such file" in fails("--kubeconfig", path)
    plugin = "exec: {apiVersion: client.authentication.k8s.io/v1, command: /absent}\n    x: "
    for text, cause in (
        ("clusters: [", "as a kubeconfig"),
        ("\n", "it is empty"),
        (good.replace("server: ", "x: "), "has no server"),
        (good.replace("token: ", plugin), "that it names: No such file"),
    ):
        path.write_text(text)
        result = run("extender", "--listen=127.0.0.1:0", "--kubeconfig", path)
        assert result.returncode == 2
        assert cause in result.stderr
    path.write_text(good.replace("token: ", "token: wrong"))
    assert "Unauthorized" in fails("--kubeconfig", path, status=3)
    path.write_text(good.replace(control_plane.url, f"https://127.0.0.1:{free_port()}"))
    assert "cannot be reached" in fails("--kubeconfig", path, status=3)
    assert "not a loopback address" in fails("--listen", "0.0.0.0:0")
    assert "go together" in fails("--tls-cert", path)


def test_no_pod_is_bound_onto_leased_memory_while_a_restarted_agent_recovers(cluster):
    node = cluster.add_node()
    (pod,) = cluster.add_pods("new")
    cluster.start_extender()
    with Holders(node.agent.address) as holders:
        lease = holders.granted(28 * GIB).lease
        node.agent.stop()
    node.start_agent("--lease-grace", "4s")
    eventually(lambda: "waiting for leases to be reclaimed" in cluster.bind(pod, node))
    with Holders(node.agent.address) as holders:
        holders.granted(28 * GIB, reclaim=lease)
        eventually(lambda: "in use or leased" in cluster.bind(pod, node))
        assert not cluster.state()[0]
    eventually(lambda: not cluster.bind(pod, node))
