from hypothesis import given
from hypothesis import strategies as st

from gpustat_svc.agent.conditions import GPU_LOST
from gpustat_svc.agent.snapshots.device_index import DeviceIndex
from gpustat_svc.model.devices import unreadable_gpu, was_read
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_FAILED, Gpu

# A reading lists any of six GPUs in any order, and each either answers or cannot name itself.
readings = st.lists(st.tuples(st.sampled_from("abcdef"), st.booleans()), unique_by=lambda e: e[0])


@given(st.lists(readings, max_size=8))
def test_an_index_never_passes_from_one_gpu_to_another(history):
    index = DeviceIndex()
    owners = {}
    for entries in history:
        gpus = [
            Gpu(index=index, uuid=uuid)
            if answers
            else unreadable_gpu(index, "", MISSING_REASON_FAILED, GPU_LOST)
            for index, (uuid, answers) in enumerate(entries)
        ]
        listed = index.assign(gpus)

        assert [gpu.index for gpu in listed] == list(range(len(listed)))
        named = {gpu.index: gpu.uuid for gpu in listed if gpu.uuid}
        assert owners.items() <= named.items()
        assert len(set(named.values())) == len(named)
        assert {gpu.uuid for gpu in listed if was_read(gpu)} == {
            u for u, answers in entries if answers
        }
        owners = named
