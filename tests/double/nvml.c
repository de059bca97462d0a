/* A stand-in for libnvidia-ml.so.1. Each function puts its answer from the table where NVML's
 * would. It is compiled against NVIDIA's header, so the signatures and layouts are the real ones.
 */
#include "table.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <time.h>
#include <unistd.h>

#define ASK(device, function)                                        \
    Answer a;                                                        \
    nvmlReturn_t status = ask((const char *)(device), function, &a); \
    if (status != NVML_SUCCESS) return status

/* For a function with a selector: its lines are named like ClockInfo/1. */
#define ASK_AT(device, function, selector)                              \
    char name[128];                                                     \
    snprintf(name, sizeof name, function "/%u", (unsigned)(selector)); \
    ASK(device, name)

#define NUMBER(function, type)                                          \
    nvmlReturn_t nvmlDeviceGet##function(nvmlDevice_t d, type *value) { \
        ASK(d, #function);                                              \
        *value = a.at[0];                                               \
        return status;                                                  \
    }

#define PAIR(function, type)                                                          \
    nvmlReturn_t nvmlDeviceGet##function(nvmlDevice_t d, type *first, type *second) { \
        ASK(d, #function);                                                            \
        *first = a.at[0], *second = a.at[1];                                          \
        return status;                                                                \
    }

static nvmlReturn_t text(const void *device, const char *function, char *out, unsigned size) {
    ASK(device, function);
    if (strlen(a.text) >= size) return NVML_ERROR_INSUFFICIENT_SIZE;
    strcpy(out, a.text);
    return status;
}

/* The system */

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    puts("NVML may print to stdout."), fflush(stdout);
    ASK(SYSTEM, "Init");
    return status;
}

nvmlReturn_t nvmlShutdown(void) {
    ASK(SYSTEM, "Shutdown");
    return status;
}

const char *nvmlErrorString(nvmlReturn_t result) { return "Unknown Error"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned size) {
    return text(SYSTEM, "DriverVersion", out, size);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) {
    ASK(SYSTEM, "CudaDriverVersion");
    *version = a.at[0];
    return status;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    ASK(SYSTEM, "Count");
    *count = a.at[0];
    return status;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    ASK_AT(SYSTEM, "Device", index);
    *device = handle_of(a.text);
    return ask((const char *)*device, "Handle", &a);
}

/* Identity */

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t d, char *out, unsigned size) {
    return text(d, "UUID", out, size);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t d, char *out, unsigned size) {
    return text(d, "Name", out, size);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t d, nvmlPciInfo_t *pci) {
    return text(d, "PciInfo", pci->busId, sizeof pci->busId);
}

NUMBER(Index, unsigned)
NUMBER(MinorNumber, unsigned)
NUMBER(NumaNodeId, unsigned)
PAIR(CudaComputeCapability, int)

/* Figures */

NUMBER(PowerUsage, unsigned)
NUMBER(EnforcedPowerLimit, unsigned)
NUMBER(PowerManagementLimit, unsigned)
NUMBER(TotalEnergyConsumption, unsigned long long)
NUMBER(FanSpeed, unsigned)
NUMBER(PcieReplayCounter, unsigned)
NUMBER(CurrentClocksEventReasons, unsigned long long)
NUMBER(CurrentClocksThrottleReasons, unsigned long long)
NUMBER(CurrPcieLinkGeneration, unsigned)
NUMBER(CurrPcieLinkWidth, unsigned)
NUMBER(PerformanceState, nvmlPstates_t)
NUMBER(ComputeMode, nvmlComputeMode_t)
NUMBER(PersistenceMode, nvmlEnableState_t)
PAIR(EncoderUtilization, unsigned)
PAIR(DecoderUtilization, unsigned)

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t d, nvmlMemory_t *memory) {
    ASK(d, "MemoryInfo");
    *memory = (nvmlMemory_t){.total = a.at[0], .used = a.at[1] + a.at[2], .free = a.at[3]};
    return status;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t d, nvmlMemory_v2_t *memory) {
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    ASK(d, "MemoryInfo_v2");
    memory->total = a.at[0], memory->reserved = a.at[1];
    memory->used = a.at[2], memory->free = a.at[3];
    return status;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t d, nvmlUtilization_t *rates) {
    ASK(d, "UtilizationRates");
    *rates = (nvmlUtilization_t){.gpu = a.at[0], .memory = a.at[1]};
    return status;
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t d, nvmlTemperatureSensors_t s, unsigned *out) {
    ASK_AT(d, "Temperature", s);
    *out = a.at[0];
    return status;
}

nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t d, nvmlTemperature_t *out) {
    if (out->version != nvmlTemperature_v1) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    ASK_AT(d, "Temperature", out->sensorType);
    out->temperature = a.at[0];
    return status;
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t d, nvmlClockType_t type, unsigned *mhz) {
    ASK_AT(d, "ClockInfo", type);
    *mhz = a.at[0];
    return status;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t d, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t counter, unsigned long long *count) {
    if (counter != NVML_VOLATILE_ECC) return NVML_ERROR_NOT_SUPPORTED;
    ASK_AT(d, "TotalEccErrors", type);
    *count = a.at[0];
    return status;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t d, unsigned *corrected, unsigned *uncorrected,
                                       unsigned *pending, unsigned *failed) {
    ASK(d, "RemappedRows");
    *corrected = a.at[0], *uncorrected = a.at[1], *pending = a.at[2], *failed = a.at[3];
    return status;
}

NUMBER(RetiredPagesPendingStatus, nvmlEnableState_t)

nvmlReturn_t nvmlDeviceGetRepairStatus(nvmlDevice_t d, nvmlRepairStatus_t *out) {
    if (out->version != nvmlRepairStatus_v1) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    ASK(d, "RepairStatus");
    out->bChannelRepairPending = a.at[0], out->bTpcRepairPending = a.at[1];
    return status;
}

/* The answer is the state, status, health mask and summary. An older driver has fewer of them. */
nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t d, nvmlGpuFabricInfoV_t *out) {
    ASK(d, "GpuFabricInfo");
    int is_v3 = out->version == nvmlGpuFabricInfo_v3;
    if (a.count < 3 + is_v3 || (!is_v3 && out->version != nvmlGpuFabricInfo_v2))
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    memset(&out->state, 0xEE, 4); /* The padding after the state is not to be trusted. */
    out->state = a.at[0], out->status = a.at[1], out->healthMask = a.at[2];
    if (is_v3) out->healthSummary = a.at[3];
    return status;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfo(nvmlDevice_t d, nvmlGpuFabricInfo_t *out) {
    ASK(d, "GpuFabricInfo");
    out->state = a.at[0], out->status = a.at[1];
    return status;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t d, unsigned link, nvmlEnableState_t *active) {
    ASK(d, "NvLinkState");
    if (link >= a.count) return NVML_ERROR_INVALID_ARGUMENT;
    *active = a.at[link] == NVML_NVLINK_STATE_ACTIVE;
    return status;
}

static nvmlReturn_t field_value(nvmlDevice_t d, nvmlFieldValue_t *field) {
    ASK_AT(d, "Field", field->fieldId);
    if (field->fieldId == NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX ||
        field->fieldId == NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX) {
        /* A count, and how much it grows each second. Any scope but this is one idle link. */
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        unsigned long long count = a.at[0] + (now.tv_sec + now.tv_nsec / 1e9) * a.at[1];
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
        field->value.ullVal = field->scopeId == 0xFFFFFFFF ? count : 0;
        return status;
    }
    field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
    field->value.ullVal = ~0ULL; /* Only the member that valueType names is to be trusted. */
    field->value.uiVal = a.at[0];
    return status;
}

/* The answer has one number for each link. */
static void link_states(nvmlDevice_t d, int count, nvmlFieldValue_t *fields) {
    Answer a;
    nvmlReturn_t status = ask((const char *)d, "Field/165", &a);
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        int exists = !status && field->scopeId < a.count;
        field->nvmlReturn = status || exists ? status : NVML_ERROR_INVALID_ARGUMENT;
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        field->value.uiVal = exists ? a.at[field->scopeId] : ~0U;
    }
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t d, int count, nvmlFieldValue_t *fields) {
    count_call("FieldValues");
    if (count < 1) return NVML_ERROR_INVALID_ARGUMENT;
    if (fields->fieldId == NVML_FI_DEV_NVLINK_GET_STATE)
        return link_states(d, count, fields), NVML_SUCCESS;
    for (int i = 0; i < count; i++) fields[i].nvmlReturn = field_value(d, &fields[i]);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGridLicensableFeatures_v4(nvmlDevice_t d,
                                                    nvmlGridLicensableFeatures_t *out) {
    ASK(d, "GridLicensableFeatures");
    *out = (nvmlGridLicensableFeatures_t){a.count > 0, a.count};
    for (unsigned i = 0; i < a.count; i++) out->gridLicensableFeatures[i].featureState = a.at[i];
    return status;
}

/* Topology. The answer for a pair is on a line named like P2PStatus/<the second GPU>. */

#define ASK_PAIR(first, function, second)                             \
    char name[128];                                                   \
    snprintf(name, sizeof name, function "/%s", (const char *)second); \
    ASK(first, name)

nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t d, nvmlDevice_t other, nvmlGpuP2PCapsIndex_t index,
                                    nvmlGpuP2PStatus_t *out) {
    if (index != NVML_P2P_CAPS_INDEX_NVLINK) return NVML_ERROR_INVALID_ARGUMENT;
    ASK_PAIR(d, "P2PStatus", other);
    *out = a.at[0];
    return status;
}

nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t d, nvmlDevice_t other,
                                                 nvmlGpuTopologyLevel_t *level) {
    ASK_PAIR(d, "TopologyCommonAncestor", other);
    *level = a.at[0];
    return status;
}

nvmlReturn_t nvmlDeviceGetMemoryAffinity(nvmlDevice_t d, unsigned size, unsigned long *nodes,
                                         nvmlAffinityScope_t scope) {
    ASK(d, "MemoryAffinity");
    memset(nodes, 0, size * sizeof *nodes);
    for (unsigned i = 0; i < a.count; i++) nodes[a.at[i] / 64] |= 1UL << a.at[i] % 64;
    return status;
}

/* GPM. A sample holds the answer at its time: the value of each metric ID, as "ID:value". */

struct nvmlGpmSample_st {
    char text[1024];
    double seconds;
};

nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t d, nvmlGpmSupport_t *support) {
    ASK(d, "GpmSupport");
    support->isSupportedDevice = a.at[0];
    return status;
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample) {
    count_call("GpmSampleAlloc");
    *sample = calloc(1, sizeof **sample);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) {
    count_call("GpmSampleFree");
    free(sample);
    return NVML_SUCCESS;
}

static nvmlReturn_t take_sample(nvmlDevice_t d, const char *function, nvmlGpmSample_t sample) {
    static int users;
    if (__atomic_fetch_add(&users, 1, __ATOMIC_SEQ_CST)) abort(); /* As drivers are said to. */
    nvmlReturn_t status = text(d, function, sample->text, sizeof sample->text);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    sample->seconds = status ? 0 : now.tv_sec + now.tv_nsec / 1e9;
    __atomic_fetch_sub(&users, 1, __ATOMIC_SEQ_CST);
    return status;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t d, nvmlGpmSample_t sample) {
    return take_sample(d, "GpmSample", sample);
}

nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t d, unsigned instance, nvmlGpmSample_t sample) {
    char name[32];
    sprintf(name, "GpmSample/%u", instance);
    return take_sample(d, name, sample);
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
    double older = request->sample1->seconds, newer = request->sample2->seconds;
    if (request->version != 1 || !older || newer - older < 0.1) return NVML_ERROR_INVALID_ARGUMENT;
    for (nvmlGpmMetric_t *m = request->metrics; m < request->metrics + request->numMetrics; m++) {
        char key[16];
        int length = sprintf(key, " %u:", m->metricId);
        const char *found = strstr(request->sample2->text, key);
        m->nvmlReturn = found ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
        m->value = found ? strtod(found + length, NULL) : 0;
    }
    return NVML_SUCCESS;
}

/* MIG */

PAIR(MigMode, unsigned)
NUMBER(MaxMigDeviceCount, unsigned)
NUMBER(GpuInstanceId, unsigned)
NUMBER(ComputeInstanceId, unsigned)

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t d, unsigned slot, nvmlDevice_t *mig) {
    ASK_AT(d, "MigDevice", slot);
    *mig = handle_of(a.text);
    return status;
}

nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t d, unsigned *is_mig) {
    *is_mig = !strncmp((const char *)d, "MIG-", 4);
    return NVML_SUCCESS;
}

/* Processes */

#ifdef WIDE_ENTRIES /* As in drivers from 535.43 to before 535.86, which this symbol marks. */
#define V3_ENTRY_SIZE 32
nvmlReturn_t nvmlDeviceGetConfComputeMemSizeInfo(nvmlDevice_t d, nvmlConfComputeMemSizeInfo_t *i) {
    return NVML_ERROR_NOT_SUPPORTED;
}
#else
#define V3_ENTRY_SIZE sizeof(nvmlProcessInfo_t)
#endif

static nvmlReturn_t list(nvmlDevice_t d, const char *kind, unsigned *count, void *out, size_t size) {
    ASK(d, kind);
    unsigned room = *count;
    *count = a.count / 4;
    if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) {
        unsigned long long *n = a.at + 4 * i;
        nvmlProcessInfo_t *entry = memset((char *)out + i * size, 0, size);
        *entry = (nvmlProcessInfo_t){n[0], n[1], n[2], n[3]};
    }
    return status;
}

#define LIST(kind)                                                                        \
    nvmlReturn_t nvmlDeviceGet##kind##RunningProcesses_v2(nvmlDevice_t d, unsigned *count, \
                                                          nvmlProcessInfo_v2_t *out) {    \
        return list(d, #kind "Processes", count, out, sizeof *out);                       \
    }                                                                                     \
    nvmlReturn_t nvmlDeviceGet##kind##RunningProcesses_v3(nvmlDevice_t d, unsigned *count, \
                                                          nvmlProcessInfo_t *out) {       \
        return list(d, #kind "Processes", count, out, V3_ENTRY_SIZE);                     \
    }

LIST(Compute)
LIST(Graphics)
LIST(MPSCompute)

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t d, nvmlProcessUtilizationSample_t *out,
                                             unsigned *count, unsigned long long since) {
    ASK(d, "ProcessUtilization");
    if (!a.count) return NVML_ERROR_NOT_FOUND;
    unsigned room = out ? *count : 0;
    *count = a.count / 2;
    if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++)
        out[i] = (nvmlProcessUtilizationSample_t){
            .pid = a.at[2 * i], .timeStamp = time(NULL) * 1000000ULL, .smUtil = a.at[2 * i + 1]};
    return status;
}

/* Events: lines of "<device> <data> <type>" appended to $NVML_DOUBLE/xids. As in NVML, there is no
 * history.
 */

struct nvmlEventSet_st {
    FILE *file;
    int changes;
    nvmlDevice_t devices[1024];
    unsigned long long types[1024];
    unsigned count;
};

NUMBER(SupportedEventTypes, unsigned long long)

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *out) {
    char path[4096];
    nvmlEventSet_t set = *out = calloc(1, sizeof *set);
    set->changes = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    if (inotify_add_watch(set->changes, path_of("xids", path), IN_MODIFY) < 0) abort();
    set->file = fopen(path, "re");
    fseek(set->file, 0, SEEK_END);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t d, unsigned long long types, nvmlEventSet_t set) {
    ASK(d, "SupportedEventTypes");
    if (types & ~a.at[0]) return NVML_ERROR_NOT_SUPPORTED;
    unsigned slot = __atomic_fetch_add(&set->count, 1, __ATOMIC_SEQ_CST);
    set->types[slot] = types, set->devices[slot] = d;
    return status;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned ms) {
    char line[4096], device[128];
    do {
        while (read(set->changes, line, sizeof line) > 0) continue;
        clearerr(set->file);
        while (fgets(line, sizeof line, set->file)) {
            if (!strchr(line, '\n')) { /* A write that crosses a page can be seen in part. */
                fseek(set->file, -(long)strlen(line), SEEK_CUR);
                break;
            }
            if (sscanf(line, "%127s %llu %llu", device, &event->eventData, &event->eventType) != 3)
                abort();
            event->device = handle_of(device);
            event->gpuInstanceId = event->computeInstanceId = 0xFFFFFFFF;
            for (unsigned i = 0; i < set->count; i++)
                if (set->devices[i] == event->device && set->types[i] & event->eventType)
                    return NVML_SUCCESS;
        }
    } while (poll(&(struct pollfd){set->changes, POLLIN}, 1, ms) > 0);
    return NVML_ERROR_TIMEOUT;
}
