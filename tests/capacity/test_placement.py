"""A demand for several GPUs gets the best-connected set."""

import itertools
import random

import pytest

from gpustat_svc.agent.leases import placement
from tests.double.machine import GIB, NVLINK, memory, numbered_gpu
from tests.harness import eventually


def test_nvlink_comes_first_then_the_nearest_ancestor_and_then_the_placement(machine, serve):
    machine.gpus += [numbered_gpu(number) for number in range(4, 8)]
    bridges = ({1, 2}, {5, 6})
    machine.link_between = lambda a, b: (
        NVLINK if {a, b} in bridges else 20 if a // 4 == b // 4 else 50
    )
    machine.gpus[0].memory = memory(used=60 * GIB)
    machine.gpus[5].memory = machine.gpus[6].memory = memory(used=10 * GIB)
    server = serve()
    eventually(lambda: server.fresh().gpus[0].topology.links)

    def chosen(count, **demand):
        uuids = server.client.find_fit(GIB, gpu_count=count, **demand).uuids
        return {index for index, gpu in enumerate(machine.gpus) if gpu.uuid in uuids}

    assert (chosen(2), chosen(2, spread=True)) == ({5, 6}, {1, 2})
    assert (chosen(3), chosen(3, spread=True)) == ({0, 1, 2}, {1, 2, 3})
    assert chosen(2, devices="0,4,7") == {4, 7}
    machine.gpus[5].throttle_mask = machine.gpus[1].throttle_mask = 0x20
    machine.save()
    assert chosen(2).isdisjoint({1, 5})


def test_the_simulated_node_has_a_topology_and_activity(simulated):
    gpus = simulated.fresh().gpus
    assert gpus[0].activity.sm_percent > 0 == gpus[4].activity.sm_percent
    assert gpus[7].mig_devices[0].activity.sm_percent > 0
    assert simulated.client.find_fit(GIB, gpu_count=2, devices="1,4,5").uuids == [
        gpus[4].uuid,
        gpus[5].uuid,
    ]


@pytest.mark.parametrize("seed", range(20))
def test_the_search_finds_the_first_of_the_cheapest_sets(seed):
    rng = random.Random(seed)
    size = rng.randrange(2, 11)
    pairs = {
        frozenset(pair): rng.choice([0, 1, 1, 100, 10_000])
        for pair in itertools.product(range(size), repeat=2)
    }
    costs = tuple(tuple(pairs[frozenset((a, b))] for b in range(size)) for a in range(size))
    for count in range(2, size + 1):
        assert placement._cheapest(costs, count) == min(
            (
                sum(costs[a][b] for a, b in itertools.combinations_with_replacement(chosen, 2)),
                chosen,
            )
            for chosen in itertools.combinations(range(size), count)
        )
