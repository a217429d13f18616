/* Loop and Scan. An ENTER step, the body's steps and a REPEAT step stand for each. Between two passes through the
   body, the carried tensors lie in the node's first outputs. The others are stacked from every pass. */
#include "context.h"

static halfstep_tensor without_axis(halfstep_tensor tensor, int64_t axis) {
    memmove(tensor.shape + axis, tensor.shape + axis + 1, 8 * (--tensor.rank - axis));
    return tensor;
}

static halfstep_tensor with_axis(halfstep_tensor tensor, int64_t axis, int64_t size) {
    memmove(tensor.shape + axis + 1, tensor.shape + axis, 8 * (tensor.rank++ - axis));
    tensor.shape[axis] = size;
    return tensor;
}

static int have_one_shape(halfstep_tensor a, halfstep_tensor b) { return !memcmp(a.shape, b.shape, 8 * a.rank); }

static int give_memory(Context *context, int64_t slot) {
    TRY(reserve_on_device(context, context->owned + slot, bytes_of(context->tensors + slot, slot) + SLACK));
    context->tensors[slot].data = context->owned[slot].data;
    return 0;
}

/* The shapes of the body's own inputs, and how many passes it can have. */
int shape_body(Context *context, const Loop *loop, Passes *passes) {
    halfstep_tensor *tensors = context->tensors;
    *passes = (Passes){0, loop->most_passes};
    EACH(row, loop->carried, CARRIED_WORDS) tensors[row[BODY_INPUT]] = tensors[row[FINAL]] = tensors[row[START]];
    EACH(row, loop->scanned, SLICED_WORDS) {
        int64_t length = tensors[row[WHOLE]].shape[row[AXIS]];
        if (row != words_of(loop->scanned) && length != passes->most)
            return fail(context, HALFSTEP_BAD_SHAPE, "%s scans tensors of different lengths.", weights + loop->name);
        passes->most = length;
        tensors[row[SLICE]] = without_axis(tensors[row[WHOLE]], row[AXIS]);
    }
    if (loop->counter >= 0) tensors[loop->counter] = (halfstep_tensor){NULL, SLOTS[loop->counter].rank, {1}};
    return 0;
}

void shape_stacks(Context *context, const Loop *loop, int64_t length) {
    EACH(row, loop->stacked, SLICED_WORDS)
        context->tensors[row[WHOLE]] = with_axis(context->tensors[row[SLICE]], row[AXIS], length);
}

/* Out of a scanned tensor, or into a stack. */
static int move_slice(Context *context, const int64_t *row, const Passes *passes, int is_stacked) {
    const halfstep_tensor *whole = context->tensors + row[WHOLE];
    Runs runs = runs_of(whole, row[WHOLE], row[AXIS]);
    int64_t place = row[IS_BACKWARDS] ? passes->most - 1 - passes->done : passes->done;
    char *within = (char *)whole->data + place * runs.step, *slice = context->tensors[row[SLICE]].data;
    if (is_stacked) return transfer_runs(context, within, runs.pitch, slice, runs.step, runs.step, runs.count);
    return transfer_runs(context, slice, runs.step, within, runs.pitch, runs.step, runs.count);
}

static int begin_pass(Context *context, const Loop *loop, const Passes *passes) {
    EACH(row, loop->carried, CARRIED_WORDS) {
        Block spent = context->owned[row[BODY_INPUT]];
        context->owned[row[BODY_INPUT]] = context->owned[row[FINAL]];
        context->owned[row[FINAL]] = spent;
        context->tensors[row[BODY_INPUT]] = context->tensors[row[FINAL]];
    }
    EACH(row, loop->scanned, SLICED_WORDS) {
        TRY(give_memory(context, row[SLICE]));
        TRY(move_slice(context, row, passes, 0));
    }
    if (loop->counter < 0) return 0;
    TRY(give_memory(context, loop->counter));
    return transfer(context, context->tensors[loop->counter].data, &passes->done, sizeof passes->done);
}

static int carry(Context *context, const Loop *loop, int from) {
    EACH(row, loop->carried, CARRIED_WORDS) {
        const halfstep_tensor *source = context->tensors + row[from];
        if (!have_one_shape(*source, context->tensors[row[FINAL]]))
            return fail(context, HALFSTEP_BAD_SHAPE, "%s changes the shape of a tensor.", weights + loop->name);
        TRY(give_memory(context, row[FINAL]));
        TRY(transfer(context, context->tensors[row[FINAL]].data, source->data, bytes_of(source, row[from])));
    }
    return 0;
}

static int stack(Context *context, const Loop *loop, const Passes *passes) {
    if (!passes->done) shape_stacks(context, loop, passes->most);
    EACH(row, loop->stacked, SLICED_WORDS) {
        if (!have_one_shape(context->tensors[row[SLICE]], without_axis(context->tensors[row[WHOLE]], row[AXIS])))
            return fail(context, HALFSTEP_BAD_SHAPE, "%s stacks tensors of different shapes.", weights + loop->name);
        TRY(give_memory(context, row[WHOLE]));
        TRY(move_slice(context, row, passes, 1));
    }
    return 0;
}

static int enter_loop(Context *context, const Loop *loop, Passes *passes) {
    TRY(shape_body(context, loop, passes));
    if (loop->count >= 0) TRY(fetch(context, loop->count, &passes->most));
    return carry(context, loop, START);
}

/* Takes the ENTER or REPEAT step at `at`, and says which step is next. */
int take_loop_step(Context *context, int64_t *at) {
    int is_entered = STEPS[*at].kind == KIND_ENTER;
    int64_t first = is_entered ? *at : STEPS[*at].target;
    const Loop *loop = &STEPS[first].loop;
    Passes *passes = context->passes + first;
    if (is_entered) {
        TRY(enter_loop(context, loop, passes));
    } else {
        TRY(stack(context, loop, passes));
        TRY(carry(context, loop, BODY_OUTPUT));
        passes->done++;
    }
    int64_t condition = is_entered ? loop->first_condition : loop->next_condition;
    char goes_on = passes->done < passes->most;
    if (goes_on && condition >= 0) TRY(fetch(context, condition, &goes_on));
    *at = 1 + (goes_on ? first : STEPS[first].target);
    if (goes_on) return begin_pass(context, loop, passes);
    if (!passes->done && loop->stacked.count)
        return fail(context, HALFSTEP_BAD_VALUE, "%s took no step, so it has nothing to stack.", weights + loop->name);
    EACH(row, loop->stacked, SLICED_WORDS) context->tensors[row[WHOLE]].shape[row[AXIS]] = passes->done;
    return 0;
}
