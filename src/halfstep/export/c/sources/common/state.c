/* A context's state. A call writes only to the next blocks and past the caches' ends, so one that fails changes
   nothing. Like caches are stacked in one block, and their extent is a tensor with no data that has their shape. */
#include "context.h"

enum { LEAST_ROOM = 256 };

static State *state_of(Context *context, int slot) { return context->states + slot - INPUTS; }

/* Gives the state's slots their tensors. State that has not begun gets its shape, and no data yet. */
int take_state(Context *context, const halfstep_tensor *inputs) {
    for (int slot = INPUTS; slot < FED; slot++) {
        halfstep_tensor *tensor = context->tensors + slot;
        *tensor = state_of(context, slot)->tensor;
        if (!context->has_state) {
            tensor->rank = SLOTS[slot].rank;
            for (int axis = 0; axis < tensor->rank; axis++) {
                int64_t start = LIMITS[slot].start[axis];
                tensor->shape[axis] = start >= 0 ? start : inputs[~start / MOST_RANK].shape[~start % MOST_RANK];
            }
            if (slot >= FIRST_BLOCK && slot < FIRST_EXTENT)
                tensor->shape[1 + LENGTH_AXES[slot - FIRST_BLOCK]] = LEAST_ROOM;
        }
        TRY(check_shape(context, tensor, slot));
    }
    return 0;
}

int start_state(Context *context) {
    for (int slot = INPUTS; slot < FIRST_EXTENT; slot++) {
        Block *block = &state_of(context, slot)->now;
        size_t bytes = bytes_of(context->tensors + slot, slot);
        TRY(reserve_on_device(context, block, bytes + SLACK));
        context->tensors[slot].data = block->data;
        if (slot < FIRST_BLOCK) TRY(fill_with_zeros(context, block->data, bytes));
    }
    return 0;
}

/* The caches move to a larger block, where they are the same state as before. */
static int grow(Context *context, int cache, int64_t needed) {
    int slot = FIRST_BLOCK + cache, axis = 1 + LENGTH_AXES[cache];
    State *state = state_of(context, slot);
    halfstep_tensor old = context->tensors[slot], new = old;
    while (new.shape[axis] < needed) new.shape[axis] *= 2;
    if (bytes_of(&new, slot) == SIZE_MAX) return fail(context, HALFSTEP_NO_MEMORY, "The cache is too large.");
    TRY(reserve_on_device(context, &state->next, bytes_of(&new, slot) + SLACK));
    new.data = state->next.data;

    Runs runs = runs_of(&old, slot, axis);
    int64_t used = runs.step * context->tensors[FIRST_EXTENT + cache].shape[axis - 1];
    TRY(transfer_runs(context, new.data, runs.step * new.shape[axis], old.data, runs.pitch, used, runs.count));
    TRY(wait_for_device(context));
    release_on_device(context, &state->now);
    *state = (State){context->tensors[slot] = new, state->next, {0}};
    return 0;
}

/* An engine with such caches has one step. Its sizes include the blocks' room, so it is bound again if one grows. */
int make_room_in_caches(Context *context, Binding *binding) {
    int has_grown = 0;
    for (int cache = 0; cache < CACHES; cache++) {
        int64_t needed = binding->unplaced[binding->program->lengths + cache];
        if (needed <= context->tensors[FIRST_BLOCK + cache].shape[1 + LENGTH_AXES[cache]]) continue;
        TRY(grow(context, cache, needed));
        has_grown = 1;
    }
    return has_grown ? bind_program(context, STEPS, binding, 1) : 0;
}

void adopt_state(Context *context) {
    for (int i = 0; i < STATES; i++) {
        State *state = context->states + i;
        *state = (State){context->tensors[RESULTS[OUTPUTS + i]], state->next, state->now};
        state->tensor.data = state->now.data;
    }
    for (int slot = FIRST_BLOCK; slot < FED; slot++) state_of(context, slot)->tensor = context->tensors[slot];
    for (int cache = 0; cache < CACHES; cache++) {
        int64_t length = context->bindings->unplaced[context->bindings->program->lengths + cache];
        state_of(context, FIRST_EXTENT + cache)->tensor.shape[LENGTH_AXES[cache]] = length;
    }
    context->has_state = 1;
}
