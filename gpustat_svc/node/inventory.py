"""Describes the visible GPUs in the form that the CDI checks need."""

from gpustat_svc.cdi.mapping import Inventory, VisibleDevice
from gpustat_svc.errors import Code
from gpustat_svc.model.devices import mig_instance_ids, mig_query_failed
from gpustat_svc.model.selectors import DeviceRef
from gpustat_svc.telemetry.publication import Publication
from gpustat_svc.telemetry.visibility import Visibility


def take_inventory(publication: Publication, visibility: Visibility) -> Inventory:
    state = visibility.state
    units, whole_count = [], 0
    for gpu in publication.gpus:
        minor = gpu.minor_number if gpu.HasField("minor_number") else None
        if visibility.is_visible(DeviceRef(gpu.index)):
            whole_count += 1
            units.append(VisibleDevice(gpu.uuid, gpu.index, minor, divided=gpu.mig_enabled))
        for device in gpu.mig_devices:
            units.append(VisibleDevice(device.uuid, gpu.index, minor, mig_instance_ids(device)))
    return Inventory(
        units=tuple(unit for unit in units if unit.uuid),
        driver_version=publication.header.driver_version,
        # `mig_query_failed` is also true for a GPU that could not be read at all.
        readable=not publication.error_code and not any(map(mig_query_failed, publication.gpus)),
        library_absent=publication.error_code == Code.NVML_NOT_FOUND,
        hides=state.filtering_active and not 0 < whole_count == state.total_system_gpus,
        confined=state.nvidia_visible_devices not in ("", "all"),
    )
