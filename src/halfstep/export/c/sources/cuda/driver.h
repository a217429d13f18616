/* The part of the CUDA driver that the library calls, declared here so that an export needs no CUDA toolkit. */
#include <stddef.h>

#define DRIVER_CONSTANTS(X) \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2) \
    X(CUDA_ERROR_NO_DEVICE, 100) \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75) \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76) \
    X(CU_EVENT_DISABLE_TIMING, 2) \
    X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8) \
    X(CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC, 1) \
    X(CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 1) \
    X(CU_MEMHOSTALLOC_DEVICEMAP, 2) \
    X(CU_MEMORYTYPE_DEVICE, 2) \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9) \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2) \
    X(CU_STREAM_CAPTURE_STATUS_NONE, 0)

/* Each is its symbol's whole name. */
#define DRIVER_FUNCTIONS(X) \
    X(cuCtxGetCurrent, CUcontext *) \
    X(cuCtxGetDevice, CUdevice *) \
    X(cuCtxPopCurrent_v2, CUcontext *) \
    X(cuCtxPushCurrent_v2, CUcontext) \
    X(cuDeviceGet, CUdevice *, int) \
    X(cuDeviceGetAttribute, int *, CUdevice_attribute, CUdevice) \
    X(cuDeviceGetName, char *, int, CUdevice) \
    X(cuDevicePrimaryCtxRelease_v2, CUdevice) \
    X(cuDevicePrimaryCtxRetain, CUcontext *, CUdevice) \
    X(cuDriverGetVersion, int *) \
    X(cuEventCreate, CUevent *, unsigned) \
    X(cuEventDestroy_v2, CUevent) \
    X(cuEventRecord, CUevent, CUstream) \
    X(cuEventSynchronize, CUevent) \
    X(cuFuncSetAttribute, CUfunction, CUfunction_attribute, int) \
    X(cuGetErrorString, CUresult, const char **) \
    X(cuGraphAddDependencies_v2, CUgraph, const CUgraphNode *, const CUgraphNode *, const CUgraphEdgeData *, size_t) \
    X(cuGraphAddKernelNode_v2, CUgraphNode *, CUgraph, const CUgraphNode *, size_t, const NodeParameters *) \
    X(cuGraphCreate, CUgraph *, unsigned) \
    X(cuGraphDestroy, CUgraph) \
    X(cuGraphExecDestroy, CUgraphExec) \
    X(cuGraphExecKernelNodeSetParams_v2, CUgraphExec, CUgraphNode, const NodeParameters *) \
    X(cuGraphInstantiateWithFlags, CUgraphExec *, CUgraph, unsigned long long) \
    X(cuGraphLaunch, CUgraphExec, CUstream) \
    X(cuInit, unsigned) \
    X(cuMemAlloc_v2, CUdeviceptr *, size_t) \
    X(cuMemFree_v2, CUdeviceptr) \
    X(cuMemFreeHost, void *) \
    X(cuMemHostAlloc, void **, size_t, unsigned) \
    X(cuMemcpyAsync, CUdeviceptr, CUdeviceptr, size_t, CUstream) \
    X(cuMemsetD8Async, CUdeviceptr, unsigned char, size_t, CUstream) \
    X(cuModuleGetFunction, CUfunction *, CUmodule, const char *) \
    X(cuModuleLoadData, CUmodule *, const void *) \
    X(cuModuleUnload, CUmodule) \
    X(cuPointerGetAttributes, unsigned, CUpointer_attribute *, void **, CUdeviceptr) \
    X(cuStreamGetId, CUstream, unsigned long long *) \
    X(cuStreamIsCapturing, CUstream, CUstreamCaptureStatus *) \
    X(cuStreamSynchronize, CUstream) \
    X(cuStreamWaitEvent, CUstream, CUevent, unsigned)

/* A test includes NVIDIA's cuda.h first, and holds both lists to it. */
#ifndef CUDA_VERSION
#define AS_CONSTANT(name, value) name = value,
enum { DRIVER_CONSTANTS(AS_CONSTANT) };
typedef int CUdevice;
typedef unsigned CUresult, CUdevice_attribute, CUfunction_attribute, CUpointer_attribute, CUstreamCaptureStatus;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUevent_st *CUevent;
typedef struct CUfunc_st *CUfunction;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphExec_st *CUgraphExec;
typedef struct CUgraphNode_st *CUgraphNode;
typedef struct CUmod_st *CUmodule;
typedef struct CUstream_st *CUstream;
typedef struct CUDA_KERNEL_NODE_PARAMS_v2_st CUDA_KERNEL_NODE_PARAMS_v2;
typedef struct { unsigned char from_port, to_port, type, reserved[5]; } CUgraphEdgeData;
#endif

typedef CUDA_KERNEL_NODE_PARAMS_v2 NodeParameters;
