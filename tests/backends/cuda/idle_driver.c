/* A libcuda.so.1 that runs no kernel, for a C program under Valgrind or QEMU. It is compiled against NVIDIA's cuda.h.

   Every handle is an allocation, so a leak or a second release shows. The host cannot read the GPU's addresses.
   It prints how many kernels were launched as the process ends. */
#undef NDEBUG
#include <assert.h>
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ON_GPU (1ULL << 54)
#define NEW(result) return *(result) = calloc(1, 8), CUDA_SUCCESS
#define DELETE(handle) return assert(depth && (handle)), free(handle), CUDA_SUCCESS

struct CUmod_st { int is_configured; };
struct CUgraph_st { int nodes; };
struct CUgraphExec_st { int nodes; };
static int depth, retained, launched;

__attribute__((destructor)) static void report(void) { printf("%d kernels, %d contexts\n", launched, retained); }
static void *on_host(CUdeviceptr address) { return (void *)(address & ~ON_GPU); }
static CUresult use(const void *handle) { return assert(depth && (!handle || *(char *)handle < 2)), CUDA_SUCCESS; }

static void check_kernel(CUfunction function, unsigned grid, unsigned threads, void **parameters) {
    assert(depth && ((CUmodule)function)->is_configured && grid && threads && threads % 32 == 0);
    assert(*(int *)parameters[0] == 0 || *(int *)parameters[0] == 1); /* Whether it takes its work backwards. */
}

static void check_node(const CUDA_KERNEL_NODE_PARAMS *node) {
    assert(node->gridDimY * node->gridDimZ * node->blockDimY * node->blockDimZ == 1);
    assert(!node->extra && !node->kern && !node->ctx);
    check_kernel(node->func, node->gridDimX, node->blockDimX, node->kernelParams);
}

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = VERSION, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **text) { return CUDA_ERROR_INVALID_VALUE; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { return strcpy(name, "Idle"), CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    return *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? SM / 10 : SM % 10, CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *made, CUdevice device) { return retained++, *made = (CUcontext)&depth, 0; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return retained--, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = depth ? (CUcontext)&depth : NULL, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0, use(NULL); }
CUresult cuCtxPushCurrent(CUcontext context) { return assert(retained && context == (CUcontext)&depth), depth++, 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { return assert(depth), depth--, CUDA_SUCCESS; }

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    void *memory = NULL;
    assert(depth && bytes && !posix_memalign(&memory, 256, bytes));
    return *address = (CUdeviceptr)memset(memory, 0, bytes) | ON_GPU, CUDA_SUCCESS;
}
CUresult cuMemFree(CUdeviceptr address) { DELETE(on_host(address)); }
CUresult cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) { return posix_memalign(memory, 256, bytes); }
CUresult cuMemFreeHost(void *memory) { DELETE(memory); }
CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
    return memcpy(on_host(target), on_host(source), bytes), use(stream);
}
CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t bytes, CUstream stream) {
    return assert(target & ON_GPU), memset(on_host(target), value, bytes), use(stream);
}
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *wanted, void **values, CUdeviceptr address) {
    for (unsigned i = 0; i < count; i++)
        *(int *)values[i] = (address & ON_GPU && wanted[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) * CU_MEMORYTYPE_DEVICE;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { NEW(stream); }
CUresult cuStreamDestroy(CUstream stream) { DELETE(stream); }
CUresult cuStreamGetId(CUstream stream, unsigned long long *id) { return *id = (size_t)stream, use(stream); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return *status = 0, use(stream); }
CUresult cuStreamSynchronize(CUstream stream) { return use(stream); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) { return use(stream) | use(event); }
CUresult cuEventCreate(CUevent *event, unsigned flags) { NEW(event); }
CUresult cuEventDestroy(CUevent event) { DELETE(event); }
CUresult cuEventRecord(CUevent event, CUstream stream) { return use(stream) | use(event); }
CUresult cuEventSynchronize(CUevent event) { return use(event); }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    assert(*(char *)image == '[' || !memcmp(image, "\177ELF", 4)); /* The emulator's source, or a cubin. */
    NEW(module);
}
CUresult cuModuleUnload(CUmodule module) { DELETE(module); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return assert(strlen(name)), *function = (CUfunction)module, use(module);
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    return ((CUmodule)function)->is_configured = attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 0;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    assert(config->numAttrs == (SM >= 90) && !extra);
    assert(config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
    check_kernel(function, config->gridDimX, config->blockDimX, parameters);
    return launched++, use(config->hStream);
}
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    assert((size_t)map % _Alignof(CUtensorMap) == 0 && rank == 2 && (size_t)address & ON_GPU);
    assert(sizes[0] && sizes[1] && strides[0] % 16 == 0 && box[0] && box[1] && steps[0] * steps[1] == 1);
    return memset(map, 1, sizeof *map), CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) { NEW(graph); }
CUresult cuGraphDestroy(CUgraph graph) { DELETE(graph); }
CUresult cuGraphAddKernelNode(CUgraphNode *made, CUgraph graph, const CUgraphNode *earlier, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *node) {
    return check_node(node), *made = (CUgraphNode)(size_t)++graph->nodes, CUDA_SUCCESS;
}
CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                   const CUgraphEdgeData *edge, size_t count) {
    CUgraphEdgeData early = {CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    CUgraphEdgeData plain = {0};
    assert(count == 1 && (size_t)*from + 1 == (size_t)*to && !memcmp(edge, SM >= 90 ? &early : &plain, sizeof *edge));
    return CUDA_SUCCESS;
}
CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    return *executable = memcpy(malloc(sizeof *graph), graph, sizeof *graph), CUDA_SUCCESS;
}
CUresult cuGraphExecDestroy(CUgraphExec executable) { DELETE(executable); }
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode at, const CUDA_KERNEL_NODE_PARAMS *node) {
    return assert(at && (size_t)at <= (size_t)executable->nodes), check_node(node), CUDA_SUCCESS;
}
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) { return launched += executable->nodes, use(stream); }
