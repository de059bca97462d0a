"""Which OCI configs are refused, and that any other can take an injection."""

import json

import pytest

from gpustat_svc._base.errors import InputError
from gpustat_svc.agent.cdi import injection, oci
from gpustat_svc.agent.cdi.spec import DeviceNode, Edits, Mount, SpecHook
from gpustat_svc.agent.hostfiles.host import PathStatus


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\n  // no\n  "a": 1}', "line 2, column 3: runtimes allow no comments"),
        ('{"a": [1,\n]}', "trailing comma"),
        ('{"a": "b', "line 1, column 7: unterminated string"),
        ("[]", "the config must be an object"),
        ('{"a": NaN}', "out of range"),
        ('{"a": ' + "9" * 5000 + "}", "out of range"),
        ('{"linux": {}, "Linux": {}}', "'linux' is given twice"),
        ('{"process": {"user": {"uid": true}}}', "process.user.uid must be a whole number"),
        ('{"a": ' + "[" * 64 + "]" * 64 + "}", "64 levels"),
        ("[" * 500_000, "64 levels"),
        (json.dumps({"mounts": [{}] * 50_000}), "50,000 values"),
    ],
    ids=lambda value: value[:20],
)
def test_a_config_that_runtimes_reject_is_explained(text, words):
    with pytest.raises(InputError) as caught:
        oci.parse(text)
    assert words in str(caught.value)


FULL_CONFIG = {
    "process": {"env": ["B=1"], "user": {"uid": 1, "additionalGids": [1]}},
    "mounts": [{"destination": "/a", "options": ["ro"]}],
    "hooks": {"prestart": [{"path": "/a", "args": ["a"], "ENV": ["B=1"]}]},
    "annotations": {"cdi.k8s.io/a": "a/b=c"},
    "linux": {
        "devices": [{"path": "/a", "major": 1}],
        "resources": {"devices": [{}]},
        "netDevices": {"a": {}},
    },
}
ODD_VALUES = [None, True, False, -1, 0, 200, "", "/a", "\ud800", [], [None], [[]], {}, {"a": None}]
ODD_VALUES += [{"env": None, "ENV": ["B=1"]}, {"env": ["B=1"], "ENV": None}, FULL_CONFIG]


def with_each_value_replaced(tree, replacements):
    """Yield a copy of the tree for each way to replace, remove or append one value."""
    yield from replacements
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield {other: tree[other] for other in tree if other != key}
            yield from (tree | {key: new} for new in with_each_value_replaced(value, replacements))
    elif isinstance(tree, list):
        yield from ([*tree, new] for new in with_each_value_replaced(tree[0], replacements))


def test_any_value_at_any_place_in_a_config_is_refused_or_takes_an_injection():
    edits = Edits(
        env=("A=1",),
        device_nodes=(DeviceNode(path="/dev/nvidia0"),),
        mounts=(Mount(host_path="/a", container_path="/a"),),
        hooks=(SpecHook(hook_name="prestart", path="/a"),),
        additional_gids=(5,),
    )
    for document in with_each_value_replaced(FULL_CONFIG, ODD_VALUES):
        try:
            config = oci.parse(json.dumps(document))
            oci.requested_devices(config)
        except InputError:
            continue
        injection.apply(config, edits, lambda _path: PathStatus.UNSEEN)
        after = oci.contents(oci.parse(oci.dump(config)))
        assert (after.env[-1], after.device_nodes[-1].path) == ("A=1", "/dev/nvidia0"), document
