"""Describes the visible GPUs in the form that the CDI checks need."""

from gpustat_svc._base.errors import Code
from gpustat_svc.agent.cdi.mapping import Inventory, VisibleDevice
from gpustat_svc.agent.snapshots.publication import Publication
from gpustat_svc.model.devices import mig_instance_ids, mig_query_failed
from gpustat_svc.model.selectors import DeviceRef
from gpustat_svc.model.visibility import Visibility


def take_inventory(publication: Publication, visibility: Visibility) -> Inventory:
    state = visibility.state
    devices, whole_count = [], 0
    for gpu in publication.gpus:
        minor = gpu.minor_number if gpu.HasField("minor_number") else None
        if visibility.is_visible(DeviceRef(gpu.index)):
            whole_count += 1
            devices.append(VisibleDevice(gpu.uuid, gpu.index, minor, is_mig_parent=gpu.mig_enabled))
        for device in gpu.mig_devices:
            devices.append(VisibleDevice(device.uuid, gpu.index, minor, mig_instance_ids(device)))
    return Inventory(
        devices=tuple(device for device in devices if device.uuid),
        driver_version=publication.header.driver_version,
        # `mig_query_failed` is also true for a GPU that could not be read at all.
        readable=not publication.error_code and not any(map(mig_query_failed, publication.gpus)),
        nvml_missing=publication.error_code == Code.NVML_NOT_FOUND,
        has_hidden_gpus=state.filtering_active and not 0 < whole_count == state.total_system_gpus,
        limited_by_runtime=state.nvidia_visible_devices not in ("", "all"),
    )
