"""The two readings of CUDA_VISIBLE_DEVICES, as plain functions of four GPUs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustat_svc.model.visibility import Visibility
from gpustat_svc.v1.snapshot_pb2 import Gpu, MigDevice
from tests.double.machine import uuid_of

UUIDS = [uuid_of(index) for index in range(4)]
MIGS = [uuid_of(number, "MIG") for number in range(3)]


def node():
    gpus = [Gpu(index=index, uuid=uuid, name="H100") for index, uuid in enumerate(UUIDS)]
    for uuid, instance in zip(MIGS, [(1, 0), (1, 1), (2, 0)], strict=True):
        device = MigDevice(uuid=uuid, gpu_instance_id=instance[0], compute_instance_id=instance[1])
        gpus[3].mig_devices.append(device)
    return gpus


def decide(value, rule, gpus=None, driver="580.95.05", **variables):
    if value is not None:
        variables["CUDA_VISIBLE_DEVICES"] = value
    visibility = Visibility(variables, rule)
    return visibility.apply(gpus or node(), driver), visibility.state


def ids(value, rule):
    return list(decide(value, rule)[1].visible_gpu_ids)


def finding_codes(*arguments, **details):
    return [finding.code for finding in decide(*arguments, **details)[1].findings]


@pytest.mark.parametrize(
    ("value", "lenient", "cuda"),
    [
        (None, [0, 1, 2, 3], [0, 1, 2, 3]),
        *(
            (nothing, [], [])
            for nothing in ("", " ", ",", "-1", "abc", "NoDevFiles", "all", "GPU-")
        ),
        ("2,0", [2, 0], [2, 0]),
        ("0, 1", [0, 1], [0, 1]),
        ("0,1,", [0, 1], [0, 1]),
        ("0 1 2", [0, 1, 2], [0]),
        ("0,1 2", [0, 1, 2], [0, 1]),
        ("0,,1", [0, 1], [0]),
        ("0,abc,2", [0, 2], [0]),
        ("0,-1,2", [0, 2], [0]),
        ("0,9,2", [0, 2], [0]),
        ("0,1,1", [0, 1], []),
        ("1gpu2,2ampere", [], [1, 2]),
        ("2,+3,-0", [2], [2, 3, 0]),
        ("\u0661", [], []),  # A digit to Python, but not to C.
        ("9" * 5000, [], []),
        (UUIDS[2], [2], [2]),
        (f"{UUIDS[2][:6]},{UUIDS[0][:6]}", [2, 0], [2, 0]),
        (f"{UUIDS[1]},GPU-a,{UUIDS[2]}", [1, 2], [1]),
        (f"{UUIDS[1]},{UUIDS[1][:8]}", [1], []),
        (f"{UUIDS[1]},2", [1, 2], [1]),
        (f"0,{UUIDS[1]}", [0, 1], [0]),
        (MIGS[0], [3], [3]),
        (f"MIG-{UUIDS[3]}/2/0", [3], [3]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_each_rule_selects_the_expected_gpus(value, lenient, cuda):
    assert (ids(value, "lenient"), ids(value, "cuda")) == (lenient, cuda)
    assert ("RULES_DISAGREE" in finding_codes(value, "cuda")) == (set(lenient) != set(cuda))


def test_each_kind_of_bad_entry_has_its_code():
    assert finding_codes("0,x,9,GPU-a,0", "lenient")[:4] == [
        "ENTRY_INVALID",
        "ENTRY_ABSENT",
        "ENTRY_AMBIGUOUS",
        "ENTRY_REPEATED",
    ]


@pytest.mark.parametrize(("driver", "usable"), [("525.60", MIGS[:1]), ("570.86", MIGS[::2])])
def test_cuda_uses_only_some_mig_devices_together(driver, usable):
    (gpu,), _state = decide(",".join(MIGS), "cuda", driver=driver)
    assert [device.uuid for device in gpu.mig_devices] == usable


def test_mixed_models_make_indices_uncertain_but_not_uuids():
    gpus = node()
    gpus[0].name = "T4"
    assert finding_codes("0", "lenient", gpus) == ["CUDA_ORDER_UNCERTAIN"]
    assert finding_codes("0", "lenient", gpus, CUDA_DEVICE_ORDER="PCI_BUS_ID") == []
    assert finding_codes(UUIDS[0], "lenient", gpus) == []


def test_a_prefix_keeps_its_first_meaning_when_another_gpu_comes_to_share_it():
    visibility = Visibility({"CUDA_VISIBLE_DEVICES": "GPU-a"}, "lenient")
    assert [gpu.uuid for gpu in visibility.apply(node()[:1], "")] == UUIDS[:1]
    assert [gpu.uuid for gpu in visibility.apply(node(), "")] == UUIDS[:1]


names = st.sampled_from([*"0123", *UUIDS, *(uuid[:7] for uuid in UUIDS)])
junk = st.sampled_from(["-1", "9", "abc", "GPU-ff", "GPU-a", "MIG-x", "x0"])
rules = st.sampled_from(["lenient", "cuda"])
values = st.lists(names | junk | st.sampled_from(["", *MIGS]) | st.text(max_size=3)).map(",".join)
distinct_indices = st.lists(st.integers(0, 3), unique=True)


def index_of(name):
    return next(i for i, uuid in enumerate(UUIDS) if name == str(i) or uuid.startswith(name))


@given(values, rules)
def test_the_report_always_describes_what_is_served(value, rule):
    gpus, state = decide(value, rule)
    assert [gpu.index for gpu in gpus] == sorted(state.visible_gpu_ids)
    assert (state.visible_gpu_count, state.total_system_gpus) == (len(gpus), 4)
    assert set(state.cuda_gpu_ids) <= set(state.visible_gpu_ids)
    state.SerializeToString()


@given(st.lists(names | junk), st.sampled_from([",", " ", ", ", "\t"]))
def test_lenient_shows_just_what_is_named_in_the_order_named(entries, separator):
    named = [e for e in entries if e in "0123" or (e.startswith("GPU-a") and e != "GPU-a")]
    assert ids(separator.join(entries), "lenient") == list(dict.fromkeys(map(index_of, named)))


@given(distinct_indices, st.booleans(), rules)
def test_both_rules_agree_on_a_valid_value_without_a_warning(indices, by_uuid, rule):
    value = ",".join(UUIDS[index] if by_uuid else str(index) for index in indices)
    assert (ids(value, rule), finding_codes(value, rule)) == (indices, [])


@given(distinct_indices, junk, values)
def test_cuda_reads_nothing_after_a_bad_entry(indices, bad, rest):
    assert ids(",".join([*map(str, indices), bad, rest]), "cuda") == indices
