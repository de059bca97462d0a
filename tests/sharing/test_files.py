"""The device plugin's config and the node's labels, as people really save them."""

import json
from textwrap import indent

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gpustat_svc._base.errors import InputError
from gpustat_svc.agent.tenants.replicas import labels
from gpustat_svc.agent.tenants.replicas.manifests import find_config
from gpustat_svc.v1.config_pb2 import SharingStrategy
from tests.sharing.samples import CONFIG, LABELS, config_map, config_with_replicas, nested_configs

GPU = "nvidia.com/gpu"
NAMESPACE = "apiVersion: v1\nkind: Namespace\nmetadata: {name: gpu}\n"


def shared(text, key=""):
    """Return the advertised name and the replica count of each resource that a config shares."""
    config = find_config(text if isinstance(text, bytes) else text.encode(), key)
    return {name: tuple(resource) for name, resource in config.shared.items()}


ENCODINGS = {
    "plain": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "comments": lambda text: f"# GPUs\n\n{text}\n# end\n".encode(),
}
OPERATOR_VALUES = nested_configs("devicePlugin:\n  config:\n    data:\n", 6, any=CONFIG)
LAYOUTS = {
    "bare": CONFIG,
    "JSON": json.dumps(yaml.safe_load(CONFIG), indent=2),
    "short name": CONFIG.replace("nvidia.com/", ""),
    "other case": CONFIG.replace("timeSlicing", "timeslicing"),
    "repeated key": CONFIG.replace("      replicas", "      replicas: 9\n      replicas"),
    "ConfigMap": config_map(any=CONFIG),
    "default key": config_map(other=config_with_replicas(2), default=CONFIG),
    "manifests": f"---\n{NAMESPACE}---\n{config_map(a='x: 1')}\n---\n{config_map(any=CONFIG)}---\n",
    "joined files": f"{NAMESPACE}\ufeff---\n{config_map(any=CONFIG)}---\nconfig: {{name: x}}\n",
    "List": yaml.safe_dump({"kind": "List", "items": [yaml.safe_load(config_map(any=CONFIG))]}),
    "Helm": nested_configs(
        "config:\n  default: b\n  map:\n", 4, a=config_with_replicas(2), b=CONFIG
    ),
    "Operator": OPERATOR_VALUES,
    "parent chart": "gpu-operator:\n" + indent(OPERATOR_VALUES, "  "),
    "Flux": "kind: HelmRelease\nspec:\n  values:\n" + indent(OPERATOR_VALUES, "    "),
    "Flux's ConfigMap": config_map(**{"values.yaml": OPERATOR_VALUES}),
    "k3s": "kind: HelmChart\nspec:\n  valuesContent: |\n" + indent(OPERATOR_VALUES, "    "),
    "Argo CD": "kind: Application\nspec:\n sources:\n - helm:\n    valuesObject:\n"
    + indent(OPERATOR_VALUES, "     "),
    "GKE": '{"GPUSharingConfig": {"GPUSharingStrategy": "mps", "MaxSharedClientsPerGPU": 4}}',
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_config_reads_the_same_in_every_layout_and_encoding(layout, encoding):
    assert shared(ENCODINGS[encoding](LAYOUTS[layout])) == {GPU: (GPU, 4)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            config_with_replicas(0),
            "line 6: replicas must be a whole number from 2 to 1,000,000, not 0",
        ),
        (config_with_replicas(1), "from 2 to 1,000,000, not 1"),
        (config_with_replicas(2.5), "not 2.5"),
        (config_with_replicas("yes"), "not true"),
        (config_with_replicas(10**12), "not 1000000000000"),
        (config_with_replicas('"4"'), "replicas must be a number without quotes, not the text '4'"),
        (config_map(any=config_with_replicas(1)), "in 'any', line 10: replicas"),
        (CONFIG.replace("replicas", "Replicas"), "a resource needs `replicas`"),
        (CONFIG.replace("v1", "v2"), "version must be v1"),
        (CONFIG.replace("/gpu", "/" + "g" * 60), "63 characters"),
        (CONFIG + "    - {name: gpu, replicas: 2}\n", "nvidia.com/gpu is listed twice"),
        (CONFIG + "      devices: some\n", "devices must be all, a count"),
        (CONFIG + "    renameByDefault: 'true'\n", "must be true or false"),
        (CONFIG + "flags: {migStrategy: both}\n", "none, single or mixed"),
        ("sharing: {timeSlicing: {resources: []}}", "needs a list of `resources`"),
        (CONFIG.replace("  timeS", "\ttimeS"), "a tab indents"),
        (f"{CONFIG}---\n{config_with_replicas(2)}", "2 of its documents"),
        (config_map(a=CONFIG, b=CONFIG), "('a', 'b'); name one with --device-plugin-config-key"),
        (config_map(any=CONFIG).replace(" |", ""), "put |- after its colon"),
        ("config: {name: slicing}", "only name a ConfigMap"),
        (NAMESPACE, "no ConfigMap with `data`, only the kinds 'Namespace'"),
        ("a: b", "no device plugin config"),
        (config_with_replicas(49).replace("timeSlicing", "mps"), "MPS allows 48"),
        ("# nothing\n", "empty"),
    ],
)
def test_an_invalid_config_gets_its_cause(text, cause):
    with pytest.raises(InputError) as error:
        shared(text)
    assert cause in str(error.value)


def test_a_key_chooses_a_config_and_must_exist():
    text = config_map(default=CONFIG, big=config_with_replicas(8))
    assert shared(text, "big") == {GPU: (GPU, 8)}
    with pytest.raises(InputError, match=r"no config named 'huge' \(it has 'default', 'big'\)"):
        shared(text, "huge")


@pytest.mark.parametrize(
    ("more", "ignored"),
    [
        ("      devices: [0]\n", "line 7: `devices` has no effect"),
        ("      devices: 1\n", "line 7: `devices` has no effect"),
        ("      rename: gpu-small\n", "line 7: `rename` has no effect"),
        ("    renamebydefault: true\n", "did you mean renameByDefault?"),
        ("flags: {mig-strategy: single, failOnInitError: true}\n", "'mig-strategy' is not"),
        ("resources: {gpus: [{pattern: '*', name: a}]}\n", "`resources` outside `sharing`"),
    ],
)
def test_what_the_plugin_ignores_is_ignored_and_reported(more, ignored):
    assert shared(CONFIG + more) == {GPU: (GPU, 4)}
    (clause,) = find_config((CONFIG + more).encode(), "").ignored
    assert ignored in clause


@pytest.mark.parametrize(
    ("flags", "ignored"),
    [
        ("{renameByDefault: true}", "`renameByDefault` has no effect under flags; move it to shar"),
        ("{plugin: {migStrategy: mixed}}", "under flags.plugin; move it to flags"),
        ("{sharing: {}}", "move it to the top level"),
    ],
)
def test_a_setting_under_the_wrong_key_is_reported(flags, ignored):
    (report,) = find_config(f"{CONFIG}\nflags: {flags}\n".encode(), "").ignored
    assert ignored in report
    fine = "{migStrategy: none, failOnInitError: true, plugin: {passDeviceSpecs: true}}"
    assert not find_config(f"{CONFIG}\nflags: {fine}\n".encode(), "").ignored


def test_a_config_that_has_no_effect_is_reported():
    for text, clause in ((f"version: v1\n---\n{CONFIG}", "nothing after"), ("# to do", "is empty")):
        config = find_config(config_map(any=text).encode(), "")
        assert (config.shared, clause in config.ignored[0]) == ({}, True)


def test_mps_wins_and_may_rename():
    mps = "  mps: {renameByDefault: true, resources: [{name: gpu, replicas: 3, devices: all}]}\n"
    config = find_config((CONFIG + mps).encode(), "")
    assert config.strategy == SharingStrategy.SHARING_STRATEGY_MPS
    assert config.shared == {GPU: (f"{GPU}.shared", 3)}
    assert config.ignored == ["line 3: `mps` overrides `timeSlicing`"]


def test_the_mig_strategy_in_helm_values_overrides_that_in_the_config():
    inner = CONFIG + "flags: {migStrategy: none}\n"
    values = nested_configs("migStrategy: mixed\nconfig:\n  map:\n", 4, a=inner)
    assert find_config(values.encode(), "").mig_strategy == "mixed"


@pytest.mark.parametrize(
    ("name", "key", "counts"),
    [
        ("nvidia-all.configmap", "", [4]),
        ("nvidia-sample.configmap", "", [4]),
        ("nvidia-fine-mig.configmap", "a100-40gb", [8, 2, 2, 3, 7]),
        ("nvidia-fine-mig.configmap", "tesla-t4", [4]),
        ("redhat-replicas-2.configmap", "", [2]),
        ("redhat-replicas-0.configmap", "", "replicas must be"),
        ("boettiger.helm-values", "", [8]),
        ("boettiger.helm-values", "no-sharing", []),
        ("eks-dotted-keys.configmap", "p3.8xlarge", [8]),
        ("eks-dotted-keys.configmap", "", "it has 2 configs"),
    ],
)
def test_real_configs(corpus, name, key, counts):
    data = (corpus / "sharing" / f"{name}.yaml").read_bytes()
    if isinstance(counts, str):
        with pytest.raises(InputError, match=counts):
            find_config(data, key)
    else:
        assert [count for _name, count in shared(data, key).values()] == counts
        assert not find_config(data, key).ignored


def as_object(kind, section):
    given = dict(line.split("=") for line in LABELS.splitlines())
    return yaml.safe_dump({"kind": kind, section: {"labels": given}})


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "text",
    [
        LABELS,
        LABELS.replace("=", '="').replace("\n", '"\n'),
        LABELS.replace("\n", ","),
        LABELS.replace("\n", " "),
        LABELS.replace("=", " = "),
        "nvidia.com/gpu.machine= " + LABELS,
        "NAME STATUS LABELS\nnode1 Ready " + LABELS.replace("\n", ","),
        json.dumps(dict(line.split("=") for line in LABELS.splitlines())),
        yaml.safe_dump({"kind": "List", "items": [yaml.safe_load(as_object("Node", "metadata"))]}),
        as_object("Node", "metadata"),
        as_object("NodeFeature", "spec"),
    ],
)
def test_labels_read_the_same_in_every_layout_and_encoding(text, encoding):
    found = labels.parse(ENCODINGS[encoding](text))
    assert (found.device_count, found.resources) == (2, {GPU: (GPU, 4)})
    assert found.strategy == SharingStrategy.SHARING_STRATEGY_TIME_SLICING


def test_labels_of_a_renamed_resource_of_mig_and_of_gke():
    assert labels.parse(LABELS.replace("-SHARED", "").encode()).resources[GPU][0] == f"{GPU}.shared"
    mixed = b"nvidia.com/gpu.replicas=0\nnvidia.com/mig-1g.5gb.replicas=2\n"
    assert labels.parse(mixed).resources == {"nvidia.com/mig-1g.5gb": ("nvidia.com/mig-1g.5gb", 2)}
    gke = b"cloud.google.com/gke-max-shared-clients-per-gpu=3"
    assert labels.parse(gke).resources == {GPU: (GPU, 3)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("nvidia.com/gpu.replicas=four", "gpu.replicas must be a whole number"),
        ("nvidia.com/gpu.count=-1", "gpu.count must be a whole number"),
        ("a=b\nnvidia.com/gpu.replicas: 4", "line 2"),
        (NAMESPACE, "one Node or NodeFeature"),
    ],
)
def test_invalid_labels_get_their_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        labels.parse(text.encode())


KEYS = """sharing timeSlicing mps resources name replicas devices rename flags migStrategy kind data
ConfigMap config map default items GPUSharingConfig GPUSharingStrategy spec labels"""
WORDS = st.sampled_from(KEYS.split())
TREES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
)


def with_value(tree, path, value):
    """Return the tree with a new value at the place that the positions in `path` lead to."""
    if not path or not tree or not isinstance(tree, dict | list):
        return value
    key = list(tree)[path[0] % len(tree)] if isinstance(tree, dict) else path[0] % len(tree)
    tree[key] = with_value(tree[key], path[1:], value)
    return tree


@given(st.sampled_from([*LAYOUTS.values()]), st.lists(st.integers(0, 3), max_size=6), TREES)
def test_any_value_anywhere_gives_a_result_or_a_message(text, path, value):
    data = yaml.safe_dump(
        with_value(next(yaml.safe_load_all(text.replace("\ufeff", ""))), path, value)
    ).encode()
    try:
        assert all(count >= 1 for _name, count in shared(data).values())
        labels.parse(data)
    except InputError as error:
        message = str(error)
    else:
        return
    assert message.isprintable()
