/* Where c_driver.c keeps its tensors: in a GPU's memory with ON_GPU, and otherwise in the host's. */
#ifdef ON_GPU
#include <cuda.h>

enum { PASSES_IN_A_QUEUE = 10 }; /* As CALLS_PER_TURN in gpu.py. */
static CUstream stream;

static void check(CUresult result) {
    if (!result) return;
    fprintf(stderr, "The program's own CUDA call failed with %d.\n", (int)result);
    exit(101);
}

static void start_device(void) {
    CUcontext context;
    check(cuInit(0));
    check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxPushCurrent(context));
    check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
}

static void end_device(void) {
    check(cuStreamDestroy(stream));
    check(cuDevicePrimaryCtxRelease(0));
}

static void wait_for_device(void) { check(cuStreamSynchronize(stream)); }

static void *allocate(size_t bytes) {
    CUdeviceptr address;
    check(cuMemAlloc(&address, bytes ? bytes : 1));
    return (void *)address;
}

static void release(void *data) { check(cuMemFree((CUdeviceptr)data)); }

static void copy(void *target, const void *source, size_t bytes) {
    if (bytes) check(cuMemcpyAsync((CUdeviceptr)target, (CUdeviceptr)source, bytes, stream));
    wait_for_device();
}

static void *to_device(void *data, size_t bytes) {
    void *moved = allocate(bytes);
    copy(moved, data, bytes);
    free(data);
    return moved;
}

static void write_data(const void *data, size_t bytes, FILE *file) {
    void *moved = malloc(bytes);
    copy(moved, data, bytes);
    fwrite(moved, 1, bytes, file);
    free(moved);
}
#else
enum { PASSES_IN_A_QUEUE = 1 };
static void *const stream = NULL;
static void start_device(void) {}
static void end_device(void) {}
static void wait_for_device(void) {}
static void *allocate(size_t bytes) { return malloc(bytes); }
static void release(void *data) { free(data); }
static void *to_device(void *data, size_t bytes) { return (void)bytes, data; }
static void write_data(const void *data, size_t bytes, FILE *file) { fwrite(data, 1, bytes, file); }
#endif
