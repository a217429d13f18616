/* The public functions, and their messages. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "context.h"

static _Thread_local char lone_message[MESSAGE_BYTES];

int fail(Context *context, int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context ? context->message : lone_message, MESSAGE_BYTES, format, arguments);
    va_end(arguments);
    return status;
}

static int enter(Context *context) {
    if (!context) return fail(NULL, HALFSTEP_BAD_ARGUMENT, "The context is null.");
    if (!atomic_flag_test_and_set(&context->is_in_use)) return 0;
    return fail(NULL, HALFSTEP_IN_USE, "Another thread is using this context. Give each thread its own.");
}

static int leave(Context *context, int status) {
    if (!status) context->message[0] = 0;
    atomic_flag_clear(&context->is_in_use);
    return status;
}

int PUBLIC(create)(int threads, Context **made) {
    if (!made) return fail(NULL, HALFSTEP_BAD_ARGUMENT, "The place for the context is null.");
    *made = NULL;
    if (threads < 0) return fail(NULL, HALFSTEP_BAD_ARGUMENT, "The threads must be 0 or more, not %d.", threads);
    TRY(check_processor());
    TRY(take_weights());
    Context *context = calloc(1, sizeof *context);
    if (!context) {
        drop_weights();
        return fail(NULL, HALFSTEP_NO_MEMORY, NO_MEMORY_FOR_A_CONTEXT);
    }
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        if (!SLOTS[slot].constant) continue;
        halfstep_tensor *tensor = context->tensors + slot;
        *tensor = (halfstep_tensor){(char *)weights + SLOTS[slot].constant + 8 * MOST_RANK, SLOTS[slot].rank, {0}};
        copy(tensor->shape, weights + SLOTS[slot].constant, 8 * MOST_RANK);
    }
    int status = open_device(context, threads);
    if (status) PUBLIC(destroy)(context);
    else *made = context;
    return status;
}

int PUBLIC(output_shapes)(Context *context, const halfstep_tensor *inputs, halfstep_tensor *outputs) {
    TRY(enter(context));
    return leave(context, find_shapes(context, inputs, outputs));
}

int PUBLIC(run)(Context *context, const halfstep_tensor *inputs, halfstep_tensor *outputs, void *cuda_stream) {
    TRY(enter(context));
    return leave(context, run_steps(context, inputs, outputs, cuda_stream));
}

int PUBLIC(reset)(Context *context) {
    TRY(enter(context));
    context->has_state = 0;
    return leave(context, 0);
}

const char *PUBLIC(error)(Context *context) { return context ? context->message : lone_message; }

void PUBLIC(destroy)(Context *context) {
    if (!context) return;
    release_on_device(context, &context->arena);
    for (int i = 0; i < SLOT_COUNT; i++) release_on_device(context, context->owned + i);
    for (int i = 0; i < FED - INPUTS; i++) {
        release_on_device(context, &context->states[i].now);
        release_on_device(context, &context->states[i].next);
    }
    close_device(context);
    for (int i = 0; i < STEP_COUNT; i++) {
        free(context->bindings[i].memory.allocated);
        free(context->bindings[i].tables.allocated);
    }
    free(context);
    drop_weights();
}
