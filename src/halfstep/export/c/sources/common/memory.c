/* The host's memory, and how much of it a tensor takes. */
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
