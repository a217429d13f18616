/* The weights file, which is mapped while any context exists. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "context.h"

const char *weights;
static pthread_mutex_t weights_lock = PTHREAD_MUTEX_INITIALIZER;
static char folder[PATH_MAX];
static int weights_users;

/* As the library loads, since its path may be relative to a working folder that later changes. */
__attribute__((constructor)) static void find_folder(void) {
    Dl_info library;
    if (dladdr(folder, &library) && realpath(library.dli_fname, folder)) *strrchr(folder, '/') = 0;
}

/* As in weights.py. It reads the file and not the mapping, so that weights which no call needs take no memory. */
static int is_intact(int file) {
    uint64_t words[2048], sum = 0, factor = 1;
    for (int64_t offset = 0; offset < WEIGHTS_BYTES;) {
        ssize_t count = pread(file, words, sizeof words, offset) / 8;
        if (count <= 0) return 0;
        for (ssize_t i = 0; i < count; i++, factor += 2) sum += (words[i] ^ words[i] >> 32) * factor;
        offset += 8 * count;
    }
    return sum == (uint64_t)CHECKSUM;
}

static int map_file(int file, const char *path) {
    const char *advice = "Copy the file that was exported with this library.";
    char stamp[sizeof STAMP];
    struct stat facts;
    if (fstat(file, &facts) || read(file, stamp, sizeof stamp) != sizeof stamp || memcmp(stamp, STAMP, sizeof stamp))
        return fail(NULL, HALFSTEP_BAD_WEIGHTS, "%s does not hold this library's weights. %s", path, advice);
    if (facts.st_size != WEIGHTS_BYTES)
        return fail(NULL, HALFSTEP_BAD_WEIGHTS, "%s has %lld bytes, not %lld. %s", path, (long long)facts.st_size,
                    (long long)WEIGHTS_BYTES, advice);
    if (!is_intact(file)) return fail(NULL, HALFSTEP_BAD_WEIGHTS, "%s is damaged. %s", path, advice);
    void *mapped = mmap(NULL, WEIGHTS_BYTES, PROT_READ, MAP_PRIVATE, file, 0);
    if (mapped == MAP_FAILED) return fail(NULL, HALFSTEP_NO_MEMORY, "Cannot map %s: %s.", path, strerror(errno));
    madvise(mapped, WEIGHTS_BYTES, MADV_HUGEPAGE);
    weights = mapped;
    return 0;
}

static int map_weights(void) {
    char path[sizeof folder + sizeof WEIGHTS_NAME];
    snprintf(path, sizeof path, "%s/%s", folder, WEIGHTS_NAME);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return fail(NULL, HALFSTEP_BAD_WEIGHTS, "Cannot read %s: %s. Keep it beside the library.", path,
                    strerror(errno));
    int status = map_file(file, path);
    close(file);
    return status;
}

int take_weights(void) {
    pthread_mutex_lock(&weights_lock);
    int status = weights_users ? 0 : map_weights();
    weights_users += !status;
    pthread_mutex_unlock(&weights_lock);
    return status;
}

void drop_weights(void) {
    pthread_mutex_lock(&weights_lock);
    if (!--weights_users) munmap((void *)weights, WEIGHTS_BYTES);
    pthread_mutex_unlock(&weights_lock);
}
