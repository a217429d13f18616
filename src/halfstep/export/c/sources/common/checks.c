/* Checks of the tensors that a caller gives. */
#include "context.h"

int check_shape(Context *context, const halfstep_tensor *tensor, int slot) {
    const Limits *limits = LIMITS + slot;
    if (tensor->rank != SLOTS[slot].rank)
        return fail(context, HALFSTEP_BAD_SHAPE, "%s has rank %d, but the model takes rank %d.", limits->name,
                    tensor->rank, (int)SLOTS[slot].rank);
    for (int axis = 0; axis < tensor->rank; axis++) {
        long long size = tensor->shape[axis], least = limits->least[axis], most = limits->most[axis];
        if (size < least || size > most)
            return fail(context, HALFSTEP_BAD_SHAPE, "%s has size %lld on axis %d, but the engine takes %s %lld.",
                        limits->name, size, axis, least == most ? "only" : size < least ? "at least" : "at most",
                        size < least ? least : most);
    }
    if (bytes_of(tensor, slot) == SIZE_MAX) return fail(context, HALFSTEP_BAD_SHAPE, "%s is too large.", limits->name);
    return 0;
}

static int check_data(Context *context, const halfstep_tensor *tensor, int64_t slot, const char *name) {
    if (!tensor->data && bytes_of(tensor, slot)) return fail(context, HALFSTEP_BAD_ARGUMENT, "%s has null data.", name);
    if ((uintptr_t)tensor->data % SLOTS[slot].element_bytes)
        return fail(context, HALFSTEP_BAD_ARGUMENT, "%s is not aligned to the size of its elements.", name);
    return 0;
}

static int overlap(const halfstep_tensor *a, int64_t a_slot, const halfstep_tensor *b, int64_t b_slot) {
    uintptr_t a_start = (uintptr_t)a->data, b_start = (uintptr_t)b->data;
    size_t a_bytes = bytes_of(a, a_slot), b_bytes = bytes_of(b, b_slot);
    return a_bytes && b_bytes && a_start < b_start + b_bytes && b_start < a_start + a_bytes;
}

int check_buffers(Context *context, const halfstep_tensor *inputs, const halfstep_tensor *outputs) {
    for (int i = 0; i < INPUTS; i++) TRY(check_data(context, inputs + i, i, LIMITS[i].name));
    for (int i = 0; i < OUTPUTS; i++) {
        const char *name = OUTPUT_NAMES[i];
        if (outputs[i].rank != SLOTS[RESULTS[i]].rank || bytes_of(outputs + i, RESULTS[i]) == SIZE_MAX)
            return fail(context, HALFSTEP_BAD_SHAPE, "%s needs a shape of rank %d, as output_shapes gives.", name,
                        (int)SLOTS[RESULTS[i]].rank);
        TRY(check_data(context, outputs + i, RESULTS[i], name));
        for (int other = -INPUTS; other < i; other++)
            if (other < 0 ? overlap(outputs + i, RESULTS[i], inputs + ~other, ~other)
                          : overlap(outputs + i, RESULTS[i], outputs + other, RESULTS[other]))
                return fail(context, HALFSTEP_BAD_ARGUMENT, "%s shares memory with another tensor.", name);
    }
    return 0;
}
