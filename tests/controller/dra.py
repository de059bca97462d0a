"""Imitates the objects of NVIDIA's DRA driver, and reads what the controller has written."""

import re

from tests.extender.cluster import TOTAL_MIB
from tests.extender.control_plane import RULES, SLICES

DRIVER = "gpu.nvidia.com"
CLAIMS = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
TEMPLATES = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaimtemplates"
DEVICE_CLASS = {
    "metadata": {"name": DRIVER},
    "spec": {"selectors": [{"cel": {"expression": f"device.driver == '{DRIVER}'"}}]},
}


def device(name, **attributes):
    size = f"{TOTAL_MIB}Mi"
    policy = {"default": size, "validRange": {"min": "1Mi", "max": size, "step": "1Mi"}}
    return {
        "name": name,
        "allowMultipleAllocations": True,
        "attributes": {key: {"string": value} for key, value in attributes.items()},
        "capacity": {"memory": {"value": size, "requestPolicy": policy}},
    }


def publish(plane, node_name, devices):
    """Publish each device in a slice of its own.

    With several in one, the 1.34 scheduler checks capacity against the wrong device:
    https://github.com/kubernetes/kubernetes/issues/133705
    """
    pool = {"name": node_name, "generation": 1, "resourceSliceCount": len(devices)}
    for each in devices:
        spec = {"driver": DRIVER, "nodeName": node_name, "pool": pool, "devices": [each]}
        plane.call(
            "POST", SLICES, {"metadata": {"name": f"{node_name}-{each['name']}"}, "spec": spec}
        )


def publish_gpus(plane, node):
    gpus = enumerate(node.machine.gpus)
    publish(plane, node.name, [device(f"gpu-{n}", type="gpu", uuid=gpu.uuid) for n, gpu in gpus])


def template_for(plane, gpu, cleanup):
    """Copy the template for 8,000 MiB so that only this GPU matches, and return the copy's name."""
    name, spec = "one-named-gpu", plane.call("GET", f"{TEMPLATES}/gpu-8000mi")["spec"]
    (request,) = spec["spec"]["devices"]["requests"]
    expression = f"device.attributes['{DRIVER}'].uuid == '{gpu.uuid}'"
    request["exactly"]["selectors"] = [{"cel": {"expression": expression}}]
    plane.call("POST", TEMPLATES, {"metadata": {"name": name}, "spec": spec})
    cleanup.callback(plane.call, "DELETE", f"{TEMPLATES}/{name}")
    return name


def tainted(plane):
    """Return the name of the device that each rule selects."""
    rules = plane.call("GET", RULES)["items"]
    return sorted(rule["spec"]["deviceSelector"]["device"] for rule in rules)


def condition(plane, node):
    conditions = plane.call("GET", f"/api/v1/nodes/{node.name}")["status"].get("conditions", ())
    return next((entry for entry in conditions if entry["type"] == "GpuUnhealthy"), {})


def events(plane):
    """Return the reason and message of each of the controller's Events, oldest first."""
    path = "/api/v1/namespaces/default/events?fieldSelector=source=gpustat-svc-controller"
    return [(event["reason"], event["message"]) for event in plane.call("GET", path)["items"]]


def write_count(plane):
    """Return how many writes the API server has been asked for, to the controller's kinds."""
    return sum(
        int(line.rpartition(" ")[2])
        for line in plane.call("GET", "/metrics").splitlines()
        if line.startswith("apiserver_request_total{")
        and re.search(r'resource="(nodes|events|devicetaintrules)"', line)
        and not re.search(r'verb="(GET|LIST|WATCH)"', line)
    )
