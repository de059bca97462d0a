"""Demands on nodes with several models or sizes of GPU."""

import pytest

from gpustat_client import GpuStatsError
from tests.double.machine import GIB, Mig, memory, numbered_gpu, uuid_of
from tests.harness import eventually, refused, run


@pytest.fixture
def mixed(machine):
    """A T4 and three H100s."""
    machine.gpus[0].name, machine.gpus[0].memory = "Tesla T4", memory(16 * GIB)
    return machine


def chosen(server, *size, **demand):
    indices = {gpu.uuid: gpu.index for gpu in server.fresh().gpus}
    return [indices[uuid] for uuid in server.client.find_fit(*size, **demand).uuids]


def refusal(server, *size, **demand):
    with pytest.raises(GpuStatsError) as raised, server.client.lease(*size, **demand):
        pass
    assert raised.value.code == "NEVER_FITS"
    return str(raised.value)


def test_several_gpus_are_of_one_model_where_that_is_possible(mixed, serve):
    server = serve()
    assert chosen(server) == [0]
    assert chosen(server, gpu_count=2) == chosen(server, GIB, gpu_count=2) == [1, 2]
    assert sorted(chosen(server, gpu_count=4)) == [0, 1, 2, 3]
    assert sorted(chosen(server, gpu_count=2, devices=[0, 3])) == [0, 3]


def test_the_model_is_a_part_of_the_name_in_any_case(mixed, serve):
    server = serve()
    assert [gpu.index for gpu in server.fresh(model=" h100 80").gpus] == [1, 2, 3]
    assert chosen(server, model="H100") == [1]
    assert "GPU 1 is another model (NVIDIA H100" in refusal(server, gpu_count=2, model="t4")
    output = run("show", "--model", "t4", "--server", server.address).stdout
    assert ("T4" in output, "H100" in output) == (True, False)
    assert "empty" in refused("fit", "--model", " ", "--server", server.address)
    with pytest.raises(GpuStatsError, match=r"filter\.model has 257"):
        server.fresh(model="x" * 257)


def test_a_demand_that_can_never_fit_gets_the_real_reason(machine, serve):
    machine.gpus += [numbered_gpu(number) for number in range(4, 16)]
    for gpu in machine.gpus[8:]:
        gpu.memory = memory(16 * GIB, 0)
    machine.add_process(machine.gpus[0])
    server = serve()
    expected = "This node cannot offer 9 whole GPUs. It has 8 that the demand could ever use."
    assert refusal(server, gpu_count=9, model="", devices=range(8)) == expected
    message = refusal(server, 20 * GIB, gpu_count=10)
    assert "It has 8 that the demand could ever use. GPU 8 holds only 16,384 MiB." in message
    output = run("fit", "--gpus", 17, "--server", server.address).stdout
    assert output.startswith("Does not fit: it needs 17 distinct devices, and has only 16 to")


def test_fit_shows_indices_and_who_is_in_the_way(machine, serve):
    machine.add_process(machine.gpus[1], "small", used=GIB)
    pid = machine.add_process(machine.gpus[1], "train", used=70 * GIB)
    machine.gpus[3].enable_mig({0: Mig(uuid_of(0, "MIG"))})
    server = serve(CUDA_VISIBLE_DEVICES="1,2,3")
    eventually(lambda: server.fresh().gpus[0].processes[0].name)
    with server.client.lease(70 * GIB, holder="sweep"):
        rows = run("fit", "--memory", "20GiB", "--server", server.address).stdout.splitlines()[3:]
    assert [row.split()[0] for row in rows] == ["1", "2", "3"]
    assert rows[0].endswith(f"its largest user is a process of 1000, train (PID {pid}).")
    assert rows[1].endswith("its largest user is a lease of sweep.")
    assert rows[2].endswith("need --allow-mig.")
    assert server.client.find_fit().verdicts[2].message.endswith("need demand.allow_mig.")
