/* A stand-in for libcuda.so.1, which only lists the GPUs that CUDA_VISIBLE_DEVICES selects.
 *
 * GPU_UUIDS is defined when this is compiled, as the machine's UUIDs in PCI order. The rules are
 * those of CUDA's programming guide and of PyTorch's tests. MIG UUIDs are not understood.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { SUCCESS = 0, ERROR_NO_DEVICE = 100, ERROR_INVALID_DEVICE = 101 };
enum { NONE = -1 };

static const char *const uuids[] = {GPU_UUIDS};
enum { GPU_COUNT = sizeof uuids / sizeof *uuids };

static int visible[GPU_COUNT], visible_count;

/* Returns the GPU whose index begins the entry, or NONE. Text after the number is ignored. */
static int by_index(const char *entry) {
    char *end;
    long index = strtol(entry, &end, 10);
    return end > entry && index >= 0 && index < GPU_COUNT ? index : NONE;
}

/* Returns the only GPU whose UUID begins with the entry, or NONE. It is an assumption, which only a
 * real driver can confirm, that the digits may be in either case and "GPU-" may not.
 */
static int by_uuid(const char *entry) {
    int found = NONE, matches = 0;
    for (int gpu = 0; gpu < GPU_COUNT; gpu++)
        if (!strncasecmp(uuids[gpu], entry, strlen(entry))) found = gpu, matches++;
    return matches == 1 && !strncmp(entry, "GPU-", 4) ? found : NONE;
}

int cuInit(unsigned flags) {
    const char *value = getenv("CUDA_VISIBLE_DEVICES");
    if (!value) {
        for (visible_count = 0; visible_count < GPU_COUNT; visible_count++)
            visible[visible_count] = visible_count;
        return SUCCESS;
    }
    char *rest = strdup(value + strspn(value, " "));
    /* The first entry decides whether the list is one of UUIDs or one of indices. */
    int (*find)(const char *) = strncmp(rest, "GPU-", 4) ? by_index : by_uuid;
    for (char *entry; (entry = strsep(&rest, ","));) {
        int gpu = find(entry);
        if (gpu == NONE) break; /* An invalid entry ends the list. */
        for (int ordinal = 0; ordinal < visible_count; ordinal++)
            if (visible[ordinal] == gpu) return ERROR_INVALID_DEVICE; /* A repeat hides all GPUs. */
        visible[visible_count++] = gpu;
    }
    return visible_count ? SUCCESS : ERROR_NO_DEVICE;
}

int cuDeviceGetCount(int *count) {
    *count = visible_count;
    return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    if (ordinal < 0 || ordinal >= visible_count) return ERROR_INVALID_DEVICE;
    *device = ordinal;
    return SUCCESS;
}

int cuDeviceGetUuid(unsigned char bytes[16], int device) {
    const char *digits = uuids[visible[device]] + strlen("GPU");
    for (int i = 0; i < 16; i++, digits += 2) {
        if (*digits == '-') digits++;
        sscanf(digits, "%2hhx", &bytes[i]);
    }
    return SUCCESS;
}
