#include "table.h"

#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
static struct stat loaded;
static char *contents;
static struct hsearch_data rows;
static void *handles;
static volatile int poison; /* Once set, every call of this process returns it. */

const char *path_of(const char *file, char buffer[4096]) {
    snprintf(buffer, 4096, "%s/%s", getenv("NVML_DOUBLE"), file);
    return buffer;
}

static void refresh(void) {
    char path[4096];
    struct stat now;
    if (stat(path_of("table", path), &now)) abort();
    if (now.st_ino == loaded.st_ino && !memcmp(&now.st_mtim, &loaded.st_mtim, sizeof now.st_mtim))
        return;
    FILE *file = fopen(path, "re");
    if (!file || fstat(fileno(file), &loaded)) abort();
    free(contents);
    contents = calloc(loaded.st_size + 1, 1);
    if (fread(contents, 1, loaded.st_size, file) != (size_t)loaded.st_size) abort();
    fclose(file);
    hdestroy_r(&rows);
    hcreate_r(loaded.st_size / 8 + 16, &rows);
    char *rest = contents, *line;
    while ((line = strsep(&rest, "\n")) && *line) {
        ENTRY row = {.key = strsep(&line, "\t")}, *entered;
        row.data = line;
        hsearch_r(row, ENTER, &entered, &rows);
    }
}

static const char *find(const char *device, const char *prefix, const char *function) {
    char key[256];
    stpcpy(stpcpy(stpcpy(stpcpy(key, device), " "), prefix), function);
    ENTRY *row;
    return hsearch_r((ENTRY){.key = key}, FIND, &row, &rows) ? row->data : NULL;
}

/* Copies out the call's fault and answer as they are now, and tells whether it has an answer. */
static int look_up(const char *device, const char *function, char fault[64], Answer *answer) {
    pthread_mutex_lock(&lock);
    refresh();
    const char *found = NULL;
    for (int i = 0; i < 4 && !found; i++)
        found = find(i & 2 ? "*" : device, "fault:", i & 1 ? "*" : function);
    strcpy(fault, found ? found : "");
    found = find(device, "", function);
    if (found && strlen(found) >= sizeof answer->text) abort();
    strcpy(answer->text, found ? found : "");
    pthread_mutex_unlock(&lock);
    return found != NULL;
}

void count_call(const char *function) {
    static int calls = -2;
    char line[4096];
    if (calls == -2) calls = open(path_of("calls", line), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (calls >= 0 && write(calls, line, sprintf(line, "%s\n", function)) < 0) abort();
}

nvmlReturn_t ask(const char *device, const char *function, Answer *answer) {
    char fault[64];
    int number, known;
    /* These answers are only parts of a call, which is counted once elsewhere. */
    if (strncmp(function, "Field/", 6) && strncmp(function, "Device/", 7)) count_call(function);
    while (known = look_up(device, function, fault, answer), !strcmp(fault, "hang")) usleep(5000);
    while (!strcmp(fault, "wedge")) pause();
    if (!strcmp(fault, "crash")) raise(SIGSEGV);
    if (!strcmp(fault, "freeze")) raise(SIGSTOP);
    if (sscanf(fault, "sleep %d", &number) == 1) usleep(1000 * number);
    double milliseconds;
    if (sscanf(fault, "queue %lf", &milliseconds) == 1) {
        pthread_mutex_lock(&driver_lock);
        usleep(1000 * milliseconds);
        pthread_mutex_unlock(&driver_lock);
    }
    if (sscanf(fault, "error %d", &number) == 1) return number;
    if (sscanf(fault, "poison %d", &number) == 1) poison = number;
    if (poison) return poison;
    if (!known) return NVML_ERROR_NOT_SUPPORTED;
    if (answer->text[0] == '!') return atoi(answer->text + 1);
    char *next = answer->text, *end;
    for (answer->count = 0; answer->count < MAX_NUMBERS; answer->count++, next = end) {
        answer->at[answer->count] = strtoull(next, &end, 10);
        if (end == next) break;
    }
    return NVML_SUCCESS;
}

static int compare(const void *a, const void *b) { return strcmp(a, b); }

nvmlDevice_t handle_of(const char *device) {
    pthread_mutex_lock(&lock);
    char **node = tfind(device, &handles, compare);
    if (!node) node = tsearch(strdup(device), &handles, compare);
    char *name = *node;
    pthread_mutex_unlock(&lock);
    return (nvmlDevice_t)name;
}
