/* The host's memory, and how tensors lie in any memory. */
#include <stdlib.h>
#include <sys/mman.h>

#include "context.h"

enum { ALIGNMENT = 4096, HUGE_PAGE = 2 << 20 };

/* A block that grows loses its contents. It takes twice as much, as pages that are never touched cost nothing. */
int reserve_on_host(Context *context, Block *block, size_t bytes) {
    if (block->data && bytes <= block->bytes) return 0;
    size_t room = block->data && bytes < 2 * block->bytes ? 2 * block->bytes : bytes;
    size_t alignment = room >= HUGE_PAGE ? HUGE_PAGE : ALIGNMENT;
    free(block->allocated);
    *block = (Block){room < SIZE_MAX / 4 ? calloc(room + 2 * alignment, 1) : NULL, NULL, 0};
    if (!block->allocated) return fail(context, HALFSTEP_NO_MEMORY, "There is no memory for %zu bytes.", bytes);
    block->data = (char *)block->allocated + -(uintptr_t)block->allocated % alignment;
    block->bytes = room;
    if (alignment == HUGE_PAGE) madvise(block->data, room, MADV_HUGEPAGE);
    return 0;
}

/* SIZE_MAX if a size is negative, or there are too many. */
size_t bytes_of(const halfstep_tensor *tensor, int64_t slot) {
    int64_t bytes = SLOTS[slot].element_bytes;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] < 0 || __builtin_mul_overflow(bytes, tensor->shape[axis], &bytes)) return SIZE_MAX;
    return bytes;
}

Runs runs_of(const halfstep_tensor *tensor, int64_t slot, int64_t axis) {
    int64_t count = 1, step = SLOTS[slot].element_bytes;
    for (int each = 0; each < axis; each++) count *= tensor->shape[each];
    for (int each = axis + 1; each < tensor->rank; each++) step *= tensor->shape[each];
    return (Runs){count, step * tensor->shape[axis], step};
}

int transfer_runs(Context *context, char *target, int64_t target_pitch, const char *source, int64_t source_pitch,
                  int64_t bytes, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        TRY(transfer(context, target + i * target_pitch, source + i * source_pitch, bytes));
    return 0;
}

/* Copies a condition or a count to the host. */
int fetch(Context *context, int64_t slot, void *value) {
    if (bytes_of(context->tensors + slot, slot) != (size_t)SLOTS[slot].element_bytes)
        return fail(context, HALFSTEP_BAD_SHAPE, "A condition or a count of steps must be one number.");
    TRY(transfer(context, value, context->tensors[slot].data, SLOTS[slot].element_bytes));
    return wait_for_device(context);
}
