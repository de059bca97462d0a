"""Which spec files load. The expected results are those of the Go library at version 1.1.0."""

import csv
import json
from random import Random

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gpustat_svc.agent.cdi import validation
from gpustat_svc.agent.cdi.registry import parse

HEAD = "cdiVersion: 1.1.0\nkind: vendor.com/class\n"
DEVICES = "devices:\n- name: a\n  containerEdits: {env: [A=1]}\n"
GOOD = HEAD + DEVICES


def load(text):
    return parse(text if isinstance(text, bytes) else text.encode())


def with_edits(edits, version="1.1.0"):
    return f"{GOOD}containerEdits: {edits}\n".replace("1.1.0", version)


def as_hook_argument(scalar):
    """Return the text that a scalar becomes in a field that takes a string."""
    parsed = load(with_edits(f"{{hooks: [{{hookName: prestart, path: /a, args: [{scalar} ]}}]}}"))
    assert parsed.error == ""
    (argument,) = parsed.spec.container_edits.hooks[0].args
    return argument


def test_real_files_get_the_librarys_verdict(corpus):
    with (corpus / "cdi" / "SOURCES.tsv").open() as table:
        rows = [row for row in csv.DictReader(table, delimiter="\t") if "/" not in row["file"]]
    assert len(rows) > 10
    for row in rows:
        error = parse((corpus / "cdi" / row["file"]).read_bytes()).error
        verdict, _, cause = row["expected_verdict_lib_1.1.0"].partition(": ")
        assert bool(error) == (verdict == "invalid"), row["file"]
        ours = {"no Spec data": "empty", "invalid spec, no devices": "no devices"}.get(cause, cause)
        assert ours in error


@pytest.mark.parametrize(
    ("written", "read"),
    [
        *((same, same) for same in ("0", "1:0", "2024-01-01", "0x", "1.2.3", "yEs", "1e999")),
        *(("010", "8"), ("0x10", "16"), ("1_000", "1000"), ("08", "8"), ("0o10", "8")),
        *(("0b11", "3"), ("+1", "1"), ("1e3", "1000"), ("1.0", "1"), ("1.10", "1.1")),
        ("1" + "0" * 20, "1e+20"),
        *(("yes", "true"), ("off", "false"), ("y", "true"), ("N", "false")),
        *(("'010'", "010"), ("!!str 1.0", "1.0"), ("null", ""), ("~", "")),
        (r'"a\\/b"', r"a\/b"),
    ],
)
def test_scalars_become_the_same_text_as_in_go(written, read):
    assert as_hook_argument(written) == read


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("1e6", "1000000"),  # Go reads 1e+06.
        ("0.123456789", "0.123456789"),  # Go reads 0.12345679.
        (".inf", "inf"),  # Go reads +Inf.
        ("!!binary aGk=", "aGk="),  # Go reads hi.
    ],
)
def test_the_documented_differences_from_go(written, read):
    assert as_hook_argument(written) == read


@pytest.mark.parametrize(
    ("written", "mode"), [("0666", 438), ("0o666", 438), ("666", 666), ("438.0", 438)]
)
def test_integers_are_read_as_in_go(written, mode):
    spec = load(with_edits(f"{{deviceNodes: [{{path: /a, fileMode: {written}}}]}}")).spec
    assert spec.container_edits.device_nodes[0].file_mode == mode


@pytest.mark.parametrize(
    "text",
    [
        GOOD.replace("\n", "\r\n"),
        GOOD.encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        f"# A comment\n---\n{GOOD}",
        f"{GOOD}---\nanything: [else",
        GOOD.replace("cdiVersion: ", "CDIVERSION: ").replace("containerEdits", "containeredits"),
        f"Kind: other.com/class\n{GOOD}",
        f"{GOOD}annotations:\ncontainerEdits:\n",
        HEAD + "devices:\n- <<: {name: a}\n  containerEdits: &shared {env: [A=1]}\n",
        json.dumps(yaml.safe_load(GOOD), indent="\t"),
        json.dumps(yaml.safe_load(GOOD)).replace("]}", "],}"),
    ],
    ids=range(11),
)
def test_ways_to_save_the_same_spec(text):
    assert load(text) == load(GOOD)
    assert load(text).error == ""


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("# nothing\n", "the file is empty"),
        ("- a\n", "line 1: the file must be a mapping, not a list"),
        (GOOD + "kind: a/b\n", "line 6: the key 'kind' is given twice"),
        (HEAD + "devices:\n- <<: {name: a}\n  name: b\n", "line 5: the key 'name' is given twice"),
        (
            GOOD + "container_edits:\n",
            "line 6: unknown field 'container_edits' (did you mean containerEdits?)",
        ),
        (GOOD.replace("  cont", "\tcont"), "line 5, column 1: a tab indents"),
        ('{\n// hi\n"kind": "a/b"}', "only # starts a comment"),
        ('{"kind": "vendor.com\\/class"}', "line 1: runtimes do not know the escape"),
        (GOOD.encode() + b"# caf\xe9\n", "line 6: the text is not UTF-8"),
        (f"```yaml\n{GOOD}```\n", "line 1, column 1: ``` is Markdown"),
        (GOOD.replace("cdiVersion: ", "cdiVersion:\xa0"), "line 1 has a no-break space"),
        (GOOD + "\0", "line 6: control characters"),
        (GOOD + "a: *b", "line 6: this alias has no complete anchor"),
        ("&a [*a]", "line 1: this alias has no complete anchor"),
        (GOOD.replace("1.1.0", "0.2.0"), "invalid version '0.2.0'"),
        (GOOD.replace("1.1.0", "0.5.1"), "invalid version '0.5.1'"),
        (GOOD.replace("1.1.0", "1.0"), "invalid version '1'"),
        *(
            (GOOD.replace("vendor.com/class", kind), "is not vendor/class")
            for kind in ("vendor", "v/class", "1a/class", "vendor/cl/ass", "vendor/clé")
        ),
        (GOOD.replace("name: a", "name: a-"), "line 4: the name 'a-'"),
        (GOOD.replace("name: a", 'name: "a\\n"'), "line 4: the name"),
        (GOOD.replace("[A=1]", "[]"), "line 4: this device has no containerEdits"),
        (GOOD + DEVICES[9:], "line 6: this device has the name of the one on line 4"),
        (with_edits("{env: [=a]}"), "line 6: the env entry '=a'"),
        (with_edits("{env: [A=b?c]}"), "line 6: in brackets, runtimes need 'A=b?c' in quotes"),
        (with_edits("{env: A=1}"), "line 6: env must be a list, not the text 'A=1'"),
        (with_edits("{mounts: [null]}"), "line 6: mounts has an empty entry"),
        (with_edits("{mounts: [{hostPath: /a}]}"), "both hostPath and containerPath"),
        (with_edits("{deviceNodes: [{type: c}]}"), "has no path"),
        (with_edits("{deviceNodes: [{path: /a, type: x}]}"), "the type 'x'"),
        (with_edits("{deviceNodes: [{path: /a, permissions: none}]}"), "the permissions 'none'"),
        (with_edits("{deviceNodes: [{path: /a, fileMode: '438'}]}"), "not the text '438'"),
        (
            with_edits("{deviceNodes: [{path: /a, fileMode: -1}]}"),
            "from 0 to 4,294,967,295, not -1",
        ),
        (with_edits("{deviceNodes: [{path: /a, major: yes}]}"), "not true"),
        (with_edits("{hooks: [{hookName: createcontainer, path: /a}]}"), "is not one of prestart"),
        (with_edits("{hooks: [{hookName: prestart}]}"), "this hook has no path"),
        (with_edits("{hooks: [{hookName: prestart, path: /a, env: [a]}]}"), "the env entry 'a'"),
        (with_edits("{intelRdt: {closID: a/b}}"), "closID 'a/b'"),
        (
            with_edits(
                "{netDevices: [{hostInterfaceName: a, name: b}, {hostInterfaceName: a, name: c}]}"
            ),
            "a net device",
        ),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_an_error_has_its_place_and_cause(text, error):
    assert error in load(text).error


@pytest.mark.parametrize(
    ("text", "needed"),
    [
        (with_edits("{mounts: [{hostPath: /a, containerPath: /a, type: bind}]}"), "0.4.0"),
        (with_edits("{deviceNodes: [{path: /a, hostPath: /b}]}"), "0.5.0"),
        (GOOD.replace("name: a", "name: 0"), "0.5.0"),
        (GOOD.replace("/class", "/cl.ass"), "0.6.0"),
        (GOOD + "annotations: {a: 1}", "0.6.0"),
        (with_edits("{intelRdt: {enableMonitoring: false}}"), "0.7.0"),
        (with_edits("{additionalGids: [5]}"), "0.7.0"),
        (with_edits("{intelRdt: {schemata: []}}"), "1.1.0"),
        (with_edits("{netDevices: [{hostInterfaceName: a, name: b}]}"), "1.1.0"),
    ],
    ids=range(9),
)
def test_each_feature_needs_its_version(text, needed):
    older = validation.VERSIONS[validation.VERSIONS.index(needed) - 1]
    assert load(text.replace("1.1.0", f"v{needed}")).error == ""
    assert f"needs at least {needed}" in load(text.replace("1.1.0", older)).error


def test_host_path_counts_only_on_the_last_device_but_is_still_nonconforming():
    device = "- name: b\n  containerEdits: {deviceNodes: [{path: /a, hostPath: /b}]}\n"
    head = HEAD.replace("1.1.0", "0.3.0")
    assert "needs at least 0.5.0" in load(head + DEVICES + device).error
    spec, error, _denied = load(head + "devices:\n" + device + DEVICES[9:])
    assert (error, validation.minimum_version(spec)[0]) == ("", "0.5.0")
    assert "needs cdiVersion 0.5.0" in next(validation.conformance_errors(spec))


ALIAS_BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 8)}]\n" for n in range(1, 30)
)
ALIAS_CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 100))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (GOOD + "#" * (8 << 20), "8 MiB"),
        ("[" * 1_000_000, "64 levels"),
        ("- " * 100_000, "64 levels"),
        (ALIAS_CHAIN, "64 levels"),
        (ALIAS_BOMB, "with aliases expanded"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]", "with aliases expanded"),
    ],
    ids=[
        "large",
        "deep flow",
        "deep block",
        "deep by aliases",
        "many by aliases",
        "long by aliases",
    ],
)
def test_a_file_over_a_limit_is_refused_with_that_limit(text, limit):
    assert limit in load(text).error


FULL_SPEC = with_edits(
    "{deviceNodes: [{path: /dev/a, major: 1, uid: 0}], additionalGids: [1], intelRdt: {closID: a},"
    " hooks: [&h {hookName: prestart, path: /a, args: [b], timeout: 1}, {<<: *h}]}"
)
FRAGMENTS = [
    *"[]{}:,-?&*!|>%@`'\"#\\\t\n\r\0\ufeff\u2028",
    *("<<: ", "!!int ", "!!binary ", "!%ff ", "*h", "null", "9" * 5000, ".nan", "1e400"),
    *(r'"\ud800"', r'"\U00110000"', "---\n", "%YAML 9.9\n"),
]


def test_a_damaged_spec_never_raises_an_exception():
    # Hypothesis takes several times as long to draw these cases as the parser takes to read them.
    random = Random(0)
    for _ in range(1000):
        text = FULL_SPEC
        for _ in range(random.randint(1, 3)):
            start = random.randint(0, len(FULL_SPEC))
            text = text[:start] + random.choice(FRAGMENTS) + text[start + random.randint(0, 6) :]
        spec, error, _denied = load(text)
        assert error or (spec.devices and spec.kind), text
        f"{spec}{error}".encode()  # This fails on a surrogate, which protobuf would refuse too.


@given(st.binary())
def test_random_bytes_are_refused(data):
    assert parse(data).error
