"""Reads and changes Node objects, and reads a controller's metrics."""

import re

from prometheus_client.parser import text_string_to_metric_families

from tests.harness import eventually, fetch

TAINT = {"key": "gpustat-svc/unhealthy", "effect": "NoSchedule"}
RESOURCE = "gpustat-svc/gpu-memory"
HTTP = "--http=127.0.0.1:0"


def get(plane, node):
    return plane.call("GET", f"/api/v1/nodes/{node.name}")


def taints(plane, node):
    return get(plane, node)["spec"].get("taints", [])


def advertised(plane, node):
    """Return the label, the capacity and the allocatable amount of GPU memory."""
    item = get(plane, node)
    places = (
        item["metadata"].get("labels", {}),
        *map(item["status"].get, ("capacity", "allocatable")),
    )
    return tuple(place.get(RESOURCE) for place in places)


def set_resource(plane, node, name, amount):
    amounts = {name: str(amount)}
    status = {"capacity": amounts, "allocatable": amounts}
    plane.call("PATCH", f"/api/v1/nodes/{node.name}/status", {"status": status})


def url_of(controller):
    found = eventually(lambda: re.search(r"/healthz on (\S+)\.\n", controller.log.read_text()))
    return f"http://{found[1]}"


def gauges(controller):
    """Return the values by name without its prefix, and with any label's value after a space."""
    _status, text = fetch(f"{url_of(controller)}/metrics")
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {
        " ".join([s.name.removeprefix("gpustat_controller_"), *s.labels.values()]): s.value
        for s in samples
    }
