/* A GPU as a library's device: a context's memory there, the stream of a call, and what its kernels report. */
#include <stdlib.h>

#include "gpu.h"

/* Words in the host's memory that kernels write, as backends/cuda/overflow.py describes. Each starts a new 16 bytes. */
typedef struct { _Alignas(STATUS_BYTES) volatile int32_t value; int32_t spoils_outputs; } Report;
typedef struct { Report late, awaited, statuses[MOST_STATUSES + 1]; } Reports;

struct Device {
    Gpu *gpu;
    Reports *reports;
    CUdeviceptr overflow_word;
    CUevent last_use, indices_checked;
    CUstream stream;
    unsigned long long last_stream;
    int has_run, waits;
    const Binding *last_binding; /* The one whose tables the arena still holds. */
    Visits visits[STEP_COUNT];
};

static void pop_context(void) {
    CUcontext popped;
    driver.cuCtxPopCurrent_v2(&popped);
}

static int allocate_reports(Device *device) {
    void *pinned = NULL;
    DRIVER(NULL, cuEventCreate, &device->last_use, CU_EVENT_DISABLE_TIMING);
    DRIVER(NULL, cuEventCreate, &device->indices_checked, CU_EVENT_DISABLE_TIMING);
    DRIVER(NULL, cuMemHostAlloc, &pinned, sizeof(Reports), CU_MEMHOSTALLOC_DEVICEMAP);
    device->reports = memset(pinned, 0, sizeof(Reports));
    device->reports->late.spoils_outputs = 1;
    DRIVER(NULL, cuMemAlloc_v2, &device->overflow_word, STATUS_BYTES);
    DRIVER(NULL, cuMemsetD8Async, device->overflow_word, 0, STATUS_BYTES, NULL);
    DRIVER(NULL, cuStreamSynchronize, NULL);
    return 0;
}

int open_device(Context *context, int threads) {
    Device *device = context->device = calloc(1, sizeof(Device));
    if (!device) return fail(NULL, HALFSTEP_NO_MEMORY, NO_MEMORY_FOR_A_CONTEXT);
    context->programs = PROGRAMS[0];
    TRY(take_gpu(&device->gpu));
    DRIVER(NULL, cuCtxPushCurrent_v2, device->gpu->handle);
    int status = allocate_reports(device);
    pop_context();
    return status;
}

/* After a fault or a fork the driver refuses everything, and there is nothing to release. */
static int enter_when_idle(Device *device) {
    if (!device->gpu || driver.cuCtxPushCurrent_v2(device->gpu->handle)) return 0;
    if (device->has_run) driver.cuEventSynchronize(device->last_use);
    return 1;
}

void release_on_device(Context *context, Block *block) {
    if (!block->data || !enter_when_idle(context->device)) return;
    driver.cuMemFree_v2((uintptr_t)block->data);
    pop_context();
}

void close_device(Context *context) {
    Device *device = context->device;
    if (!device) return;
    int is_entered = enter_when_idle(device);
    for (int i = 0; i < STEP_COUNT; i++) forget_shapes(device->visits + i);
    if (is_entered) {
        if (device->overflow_word) driver.cuMemFree_v2(device->overflow_word);
        if (device->reports) driver.cuMemFreeHost(device->reports);
        if (device->last_use) driver.cuEventDestroy_v2(device->last_use);
        if (device->indices_checked) driver.cuEventDestroy_v2(device->indices_checked);
        pop_context();
    }
    if (device->gpu) drop_gpu(device->gpu);
    free(device);
}

/* Memory. */

/* Growing waits for the GPU, so a block takes half as much again if it can. */
int reserve_on_device(Context *context, Block *block, size_t bytes) {
    if (block->data && bytes <= block->bytes) return 0;
    size_t ample = block->bytes + block->bytes / 2, room = ample > bytes ? ample : bytes;
    CUdeviceptr address = (uintptr_t)block->data;
    if (address) {
        TRY(wait_for_device(context));
        DRIVER(context, cuMemFree_v2, address);
    }
    *block = (Block){0};
    if (room == bytes || driver.cuMemAlloc_v2(&address, room))
        DRIVER(context, cuMemAlloc_v2, &address, (room = bytes) ? bytes : 1);
    *block = (Block){.data = (char *)(uintptr_t)address, .bytes = room};
    return 0;
}

int fill_with_zeros(Context *context, void *target, size_t bytes) {
    if (bytes) DRIVER(context, cuMemsetD8Async, (uintptr_t)target, 0, bytes, context->device->stream);
    return 0;
}

int transfer(Context *context, void *target, const void *source, size_t bytes) {
    if (bytes && target != source)
        DRIVER(context, cuMemcpyAsync, (uintptr_t)target, (uintptr_t)source, bytes, context->device->stream);
    return 0;
}

int wait_for_device(Context *context) {
    return checked(context, "cuStreamSynchronize", driver.cuStreamSynchronize(context->device->stream));
}

static int is_on_gpu(const Device *device, const void *address) {
    CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    int type = 0, ordinal = -1;
    return !driver.cuPointerGetAttributes(2, wanted, (void *[]){&type, &ordinal}, (uintptr_t)address) &&
           type == CU_MEMORYTYPE_DEVICE && ordinal == device->gpu->ordinal;
}

intptr_t linked_address(Context *context, const Binding *binding, int64_t home, int64_t number) {
    const Device *device = context->device;
    switch (home) {
    case HOME_WEIGHTS: return (intptr_t)device->gpu->weights + number;
    case HOME_KERNELS: return (intptr_t)device->gpu->functions[number];
    case HOME_DRIVER: return (intptr_t)table_functions[number];
    case HOME_STATUSES: return (intptr_t)(device->reports->statuses + number);
    case HOME_OVERFLOW: return (intptr_t)device->overflow_word;
    default: return (intptr_t)binding->words;
    }
}

/* Reports. */

static int check_overflow(Context *context, Report *report, const char *preface) {
    int32_t ticket = report->value;
    if (!ticket) return 0;
    report->value = 0;
    return fail(context, HALFSTEP_FP16_OVERFLOW, "%s%s", preface, weights + words_of(OVERFLOWS)[ticket]);
}

static int check_earlier_calls(Context *context) {
    const char *preface = "An earlier call failed after it had returned, and its outputs were set to NaN. ";
    return check_overflow(context, &context->device->reports->late, preface);
}

/* It waits only for what it must know. */
static int check_reports(Context *context, const Program *program, int awaits_verdict) {
    Device *device = context->device;
    if (awaits_verdict || device->waits) TRY(wait_for_device(context));
    else if (program->bad_indices.count) DRIVER(context, cuEventSynchronize, device->indices_checked);
    const Report *status = device->reports->statuses;
    EACH(message, program->bad_indices, 1)
        if (status++->value) return fail(context, HALFSTEP_BAD_VALUE, "%s", weights + *message);
    return check_overflow(context, &device->reports->awaited, "");
}

/* A call. */

/* The stream waits for the context's last call. A handle can be used again for another stream, and an id cannot. */
static int join_stream(Context *context, CUstream stream) {
    Device *device = context->device;
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    unsigned long long id = 0;
    DRIVER(context, cuStreamIsCapturing, stream, &capture);
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
        return fail(context, HALFSTEP_BAD_ARGUMENT, "The stream is being captured. The library makes its own graphs.");
    DRIVER(context, cuStreamGetId, stream, &id);
    if (device->has_run && id != device->last_stream) DRIVER(context, cuStreamWaitEvent, stream, device->last_use, 0);
    device->stream = stream;
    device->last_stream = id;
    return 0;
}

int begin_call(Context *context, const halfstep_tensor *inputs, const halfstep_tensor *outputs, void *cuda_stream) {
    Device *device = context->device;
    TRY(check_earlier_calls(context));
    DRIVER(context, cuCtxPushCurrent_v2, device->gpu->handle);
    device->waits = !cuda_stream;
    for (int i = 0; i < INPUTS + OUTPUTS && !device->waits; i++) {
        const halfstep_tensor *tensor = i < INPUTS ? inputs + i : outputs + i - INPUTS;
        device->waits = bytes_of(tensor, i < INPUTS ? i : RESULTS[i - INPUTS]) && !is_on_gpu(device, tensor->data);
    }
    int status = join_stream(context, cuda_stream);
    if (status) pop_context();
    return status;
}

static int finish(Context *context) {
    Device *device = context->device;
    DRIVER(context, cuEventRecord, device->last_use, device->stream);
    device->has_run = 1;
    if (!device->waits) return 0;
    TRY(wait_for_device(context));
    return check_earlier_calls(context);
}

/* A call that fails leaves no work under way, and no report for the next to find. */
int end_call(Context *context, int status) {
    Device *device = context->device;
    if (status || (status = finish(context))) {
        driver.cuMemsetD8Async(device->overflow_word, 0, STATUS_BYTES, device->stream);
        driver.cuStreamSynchronize(device->stream);
        device->reports->awaited.value = 0;
        for (int i = 0; i < MOST_STATUSES; i++) device->reports->statuses[i].value = 0;
    }
    pop_context();
    return status;
}

/* A region. */

/* An arena that grows takes the graphs and tables with it, even if the new one has its address. */
static int reserve_arena(Context *context, size_t bytes) {
    if (context->arena.data && bytes <= context->arena.bytes) return 0;
    for (int i = 0; i < STEP_COUNT; i++) {
        forget_shapes(context->device->visits + i);
        context->bindings[i].arena = NULL;
    }
    return reserve_on_device(context, &context->arena, bytes);
}

/* Kernels use a large tensor where it is, if they can. They find any other at its home. */
static void find_addresses(Context *context, const Step *step, const Binding *binding, int64_t *addresses) {
    for (int64_t i = 0; i < step->reads.count + step->writes.count; i++)
        addresses[i] = (intptr_t)home_of(context, binding, i);
    EACH(place, binding->program->cuda.movable, 1) {
        int64_t slot = slot_at(step, *place);
        const halfstep_tensor *tensor = context->tensors + slot;
        if (!bytes_of(tensor, slot) || (uintptr_t)tensor->data % KERNEL_ALIGNMENT) continue;
        if (is_on_gpu(context->device, tensor->data)) addresses[*place] = (intptr_t)tensor->data;
    }
}

static int transfer_places(Context *context, const Step *step, const int64_t *addresses, int64_t first, int64_t count) {
    for (int64_t i = first; i < first + count; i++) {
        int64_t slot = slot_at(step, i);
        void *own = context->tensors[slot].data, *used = (void *)addresses[i];
        size_t bytes = used ? bytes_of(context->tensors + slot, slot) : 0;
        TRY(i < step->reads.count ? transfer(context, used, own, bytes) : transfer(context, own, used, bytes));
    }
    return 0;
}

static int launch_one_by_one(Context *context, const Binding *binding, const int64_t *stage) {
    const CudaLaunches *cuda = &binding->program->cuda;
    const int64_t *first = words_of(cuda->launches) + 3 * stage[0], *last = first + 3 * (stage[1] - 1);
    return make_calls(context, binding->words, words_of(cuda->calls) + first[1], last[2] + 1 - first[1]);
}

/* A program for one shape always runs as graphs. Any other makes one in each call, once the shape recurs, while the
   GPU works. */
static int launch_stages(Context *context, const Binding *binding, Visited *shape) {
    const CudaLaunches *cuda = &binding->program->cuda;
    Device *device = context->device;
    struct Graph **graph = shape->graphs;
    EACH(stage, cuda->stages, 3) {
        if (!*graph && cuda->is_exact) TRY(make_graph(context, binding, stage, graph));
        TRY(*graph ? launch_graph(context, binding, stage, graph, device->stream)
                   : launch_one_by_one(context, binding, stage));
        if (stage[2]) DRIVER(context, cuEventRecord, device->indices_checked, device->stream);
        graph++;
    }
    graph = shape->graphs;
    EACH(stage, cuda->stages, 3) {
        if (shape->visits < VISITS_FOR_A_GRAPH) break;
        if (!*graph) return make_graph(context, binding, stage, graph);
        graph++;
    }
    return 0;
}

/* A verdict may come late only if no state and no later step rests on the results. */
int launch(Context *context, const Step *step, Binding *binding) {
    const Program *program = binding->program;
    const CudaLaunches *cuda = &program->cuda;
    Device *device = context->device;
    TRY(reserve_arena(context, binding->unplaced[program->notes]));
    int has_changed = binding->arena != context->arena.data;
    if (has_changed) link_words(context, binding);
    Visited *shape = visit(device->visits + (binding - context->bindings), binding, has_changed);

    int may_be_late = !device->waits && cuda->can_spoil_outputs && STATES + CACHES == 0 && STEP_COUNT == 1;
    int64_t addresses[MOST_PLACES + 1] = {0}, reads = step->reads.count, writes = step->writes.count;
    find_addresses(context, step, binding, addresses);
    addresses[reads + writes] = (intptr_t)(may_be_late ? &device->reports->late : &device->reports->awaited);
    EACH(pair, program->moved, 2) binding->words[pair[0]] = binding->unplaced[pair[0]] + addresses[pair[1]];
    EACH(position, cuda->streams, 1) binding->words[*position] = (intptr_t)device->stream;

    if (has_changed || device->last_binding != binding) {
        device->last_binding = NULL;
        TRY(make_calls(context, binding->words, words_of(cuda->uploads), cuda->uploads.count));
        device->last_binding = binding;
    }
    TRY(transfer_places(context, step, addresses, 0, reads));
    TRY(make_calls(context, binding->words, words_of(cuda->arguments), cuda->arguments.count));
    TRY(launch_stages(context, binding, shape));
    TRY(transfer_places(context, step, addresses, reads, writes));
    return check_reports(context, program, cuda->has_verdict && !may_be_late);
}
