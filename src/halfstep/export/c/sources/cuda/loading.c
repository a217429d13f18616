/* Finds the GPU, and puts the weights and kernels on it while any context uses it. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "gpu.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Gpu *loaded;

static int check_architecture(CUdevice ordinal) {
    int major = 0, minor = 0;
    char name[256] = "";
    DRIVER(NULL, cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, ordinal);
    DRIVER(NULL, cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, ordinal);
    if (10 * major + minor == CAPABILITY) return 0;
    DRIVER(NULL, cuDeviceGetName, name, sizeof name, ordinal);
    return fail(NULL, HALFSTEP_WRONG_DEVICE, "This library is for %s, and the %s (GPU %d) is sm_%d%d. %s", TARGET, name,
                ordinal, major, minor, "Export the engine with another --target.");
}

/* The thread's current context, or else the first GPU's primary one, which CUDA's runtime uses too. */
static int find_context(Gpu *gpu) {
    DRIVER(NULL, cuCtxGetCurrent, &gpu->handle);
    if (gpu->handle) DRIVER(NULL, cuCtxGetDevice, &gpu->ordinal);
    else DRIVER(NULL, cuDeviceGet, &gpu->ordinal, 0);
    TRY(check_architecture(gpu->ordinal));
    if (gpu->handle) return 0;
    DRIVER(NULL, cuDevicePrimaryCtxRetain, &gpu->handle, gpu->ordinal);
    gpu->has_retained = 1;
    return 0;
}

static int upload(Gpu *gpu) {
    for (int i = 0; i < BINARY_COUNT; i++) {
        const Binary *binary = BINARIES + i;
        DRIVER(NULL, cuModuleLoadData, gpu->modules + i, weights + binary->cubin);
        DRIVER(NULL, cuModuleGetFunction, gpu->functions + i, gpu->modules[i], weights + binary->name);
        DRIVER(NULL, cuFuncSetAttribute, gpu->functions[i], CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
               (int)binary->shared_bytes);
    }
    DRIVER(NULL, cuMemAlloc_v2, &gpu->weights, UPLOADED_BYTES);
    DRIVER(NULL, cuMemcpyAsync, gpu->weights, (uintptr_t)weights, UPLOADED_BYTES, NULL);
    DRIVER(NULL, cuStreamSynchronize, NULL);
    madvise((void *)weights, UPLOADED_BYTES, MADV_DONTNEED); /* A Jetson's GPU and processor have one memory. */
    return 0;
}

static int load(Gpu *gpu) {
    CUcontext popped;
    DRIVER(NULL, cuCtxPushCurrent_v2, gpu->handle);
    int status = upload(gpu);
    driver.cuCtxPopCurrent_v2(&popped);
    return status;
}

static void unload(Gpu *gpu) {
    CUcontext popped;
    if (gpu->handle && !driver.cuCtxPushCurrent_v2(gpu->handle)) {
        for (int i = 0; i < BINARY_COUNT && gpu->modules[i]; i++) driver.cuModuleUnload(gpu->modules[i]);
        if (gpu->weights) driver.cuMemFree_v2(gpu->weights);
        driver.cuCtxPopCurrent_v2(&popped);
    }
    if (gpu->has_retained) driver.cuDevicePrimaryCtxRelease_v2(gpu->ordinal);
    free(gpu);
}

static int find_or_load(Gpu **taken) {
    TRY(open_driver());
    Gpu *gpu = calloc(1, sizeof *gpu), *known = loaded;
    if (!gpu) return fail(NULL, HALFSTEP_NO_MEMORY, NO_MEMORY_FOR_A_CONTEXT);
    int status = find_context(gpu);
    while (known && known->handle != gpu->handle) known = known->next;
    if (!status && !known) status = load(gpu);
    if (status || known) {
        unload(gpu);
    } else {
        gpu->next = loaded;
        loaded = known = gpu;
    }
    if (!status) (*taken = known)->users++;
    return status;
}

int take_gpu(Gpu **taken) {
    pthread_mutex_lock(&lock);
    int status = find_or_load(taken);
    pthread_mutex_unlock(&lock);
    return status;
}

void drop_gpu(Gpu *gpu) {
    pthread_mutex_lock(&lock);
    if (!--gpu->users) {
        Gpu **link = &loaded;
        while (*link != gpu) link = &(*link)->next;
        *link = gpu->next;
        unload(gpu);
    }
    pthread_mutex_unlock(&lock);
}
