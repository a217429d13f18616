/* A call: the steps in order, and the tensors that pass between them. */
#include "context.h"

static int take_inputs(Context *context, const halfstep_tensor *inputs) {
    for (int slot = 0; slot < INPUTS; slot++) TRY(check_shape(context, inputs + slot, slot));
    memcpy(context->tensors, inputs, INPUTS * sizeof *inputs);
    return take_state(context, inputs);
}

/* Where a tensor is to be written: to the caller's output, to the next state, or else to its slot's own memory. */
static int find_room(Context *context, int64_t slot, int64_t result, void **room) {
    size_t bytes = bytes_of(context->tensors + slot, slot);
    if (result < 0 || result >= OUTPUTS) {
        Block *block = result < 0 ? context->owned + slot : &context->states[result - OUTPUTS].next;
        TRY(reserve_on_device(context, block, bytes + SLACK));
        *room = block->data;
        return 0;
    }
    size_t given = bytes_of(context->outputs + result, slot);
    if (bytes > given)
        return fail(context, HALFSTEP_BAD_SHAPE, "%s has room for %zu bytes and needs %zu. Call output_shapes first.",
                    OUTPUT_NAMES[result], given, bytes);
    *room = context->outputs[result].data;
    return 0;
}

static void join(Context *context, const Step *step) {
    const int64_t *source = words_of(step->reads);
    EACH(slot, step->writes, 1) context->tensors[*slot] = context->tensors[*source++];
}

/* Raises `bounds` to the outputs' shapes on every path from a step on. It fails only if every path does. */
static int measure(Context *context, int64_t at, halfstep_tensor *bounds) {
    while (at < STEP_COUNT) {
        const Step *step = STEPS + at;
        if (step->kind == KIND_BRANCH) {
            int otherwise = measure(context, step->target, bounds), then = measure(context, at + 1, bounds);
            return otherwise ? then : 0;
        }
        if (step->kind == KIND_JOIN) join(context, step);
        else if (step->kind == KIND_ENTER) TRY(shape_body(context, &step->loop, context->passes + at));
        else if (step->kind == KIND_REPEAT)
            shape_stacks(context, &STEPS[step->target].loop, context->passes[step->target].most);
        else TRY(bind_program(context, step, context->bindings + at, 0));
        at = step->kind == KIND_JOIN ? step->target : at + 1;
    }
    for (int i = 0; i < OUTPUTS; i++) {
        const halfstep_tensor *tensor = context->tensors + RESULTS[i];
        bounds[i].rank = tensor->rank;
        for (int axis = 0; axis < tensor->rank; axis++)
            if (tensor->shape[axis] > bounds[i].shape[axis]) bounds[i].shape[axis] = tensor->shape[axis];
    }
    return 0;
}

static int run_region(Context *context, const Step *step, Binding *binding) {
    TRY(bind_program(context, step, binding, 1));
    if (CACHES != 0) TRY(make_room_in_caches(context, binding));
    EACH(slot, step->writes, 1) TRY(find_room(context, *slot, SLOTS[*slot].result, &context->tensors[*slot].data));
    return launch(context, step, binding);
}

static int take_steps(Context *context) {
    if (!context->has_state) TRY(start_state(context));
    for (int64_t at = 0; at < STEP_COUNT;) {
        const Step *step = STEPS + at;
        if (step->kind == KIND_REGION) {
            TRY(run_region(context, step, context->bindings + at++));
        } else if (step->kind == KIND_JOIN) {
            join(context, step);
            at = step->target;
        } else if (step->kind != KIND_BRANCH) {
            TRY(take_loop_step(context, &at));
        } else {
            char is_true = 0;
            TRY(fetch(context, *words_of(step->reads), &is_true));
            at = is_true ? at + 1 : step->target;
        }
    }
    for (int i = 0; i < OUTPUTS + STATES; i++) {
        const halfstep_tensor *tensor = context->tensors + RESULTS[i];
        void *room = NULL;
        TRY(find_room(context, RESULTS[i], i, &room));
        TRY(transfer(context, room, tensor->data, bytes_of(tensor, RESULTS[i])));
    }
    return 0;
}

/* The outputs' shapes and the state change only once nothing can fail. */
static void adopt_results(Context *context) {
    for (int i = 0; i < OUTPUTS; i++)
        copy(context->outputs[i].shape, context->tensors[RESULTS[i]].shape, 8 * context->outputs[i].rank);
    adopt_state(context);
}

int find_shapes(Context *context, const halfstep_tensor *inputs, halfstep_tensor *outputs) {
    halfstep_tensor bounds[OUTPUTS] = {{0}};
    if (!inputs || !outputs) return fail(context, HALFSTEP_BAD_ARGUMENT, "The inputs or the outputs are null.");
    TRY(take_inputs(context, inputs));
    TRY(measure(context, 0, bounds));
    for (int i = 0; i < OUTPUTS; i++) {
        bounds[i].data = outputs[i].data;
        outputs[i] = bounds[i];
    }
    return 0;
}

int run_steps(Context *context, const halfstep_tensor *inputs, halfstep_tensor *outputs, void *cuda_stream) {
    if (!inputs || !outputs) return fail(context, HALFSTEP_BAD_ARGUMENT, "The inputs or the outputs are null.");
    TRY(take_inputs(context, inputs));
    TRY(check_buffers(context, inputs, outputs));
    context->outputs = outputs;
    TRY(begin_call(context, inputs, outputs, cuda_stream));
    TRY(end_call(context, take_steps(context)));
    adopt_results(context);
    return 0;
}
