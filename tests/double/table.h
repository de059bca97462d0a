/* The answers and faults that machine.py writes to $NVML_DOUBLE/table, one to a line:
 *
 *     <device> <function>\t<answer>      numbers, or text, or !<nvmlReturn_t>
 *     <device> fault:<function>\t<fault> either name may be *
 *
 * The file is read again whenever it has been replaced.
 */
#define _GNU_SOURCE
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#pragma GCC visibility push(hidden)

#define SYSTEM "system" /* The device of calls that take none. */
#define MAX_NUMBERS 2048

typedef struct {
    char text[8192];
    unsigned long long at[MAX_NUMBERS]; /* The text's leading numbers. */
    unsigned count;
} Answer;

/* Applies the call's fault, if any, and then answers. A function without a line is NOT_SUPPORTED. */
nvmlReturn_t ask(const char *device, const char *function, Answer *answer);

/* Returns a handle, which is a pointer to a permanent copy of the device's name. */
nvmlDevice_t handle_of(const char *device);

/* Appends the name to $NVML_DOUBLE/calls, if that file existed at the first call. */
void count_call(const char *function);

const char *path_of(const char *file, char buffer[4096]);

#pragma GCC visibility pop
