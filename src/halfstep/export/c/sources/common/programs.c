/* Finds the program for a region's sizes, and fills in its launch table. */
#include "context.h"

/* The words come first, as a GPU's descriptors among them must be aligned. */
static int load_program(Context *context, Binding *binding, const Program *program) {
    binding->program = NULL;
    TRY(reserve_on_host(context, &binding->memory, 8 * (2 * program->table.count + program->registers.count)));
    binding->words = (int64_t *)binding->memory.data;
    binding->unplaced = binding->words + program->table.count;
    binding->registers = binding->unplaced + program->table.count;
    copy(binding->unplaced, words_of(program->table), 8 * program->table.count);
    copy(binding->registers, words_of(program->registers), 8 * program->registers.count);
    EACH(pair, program->constants, 2) binding->registers[pair[0]] = (intptr_t)(weights + pair[1]);
    binding->registers[REGISTER_ITSELF] = (intptr_t)binding->registers;
    binding->program = program;
    return 0;
}

/* It leaves the binding filled if the sizes pass the program's guards. */
static int try_program(Context *context, Binding *binding, const Program *program) {
    const int64_t *size = binding->sizes;
    EACH(wanted, program->sizes, 1) if (*size++ != *wanted && *wanted >= 0) return 0;
    if (binding->program != program) TRY(load_program(context, binding, program));
    int64_t *registers = binding->registers;
    EACH(pair, program->given, 2) registers[pair[0]] = binding->sizes[pair[1]];
    for (;;) {
        int64_t start = registers[REGISTER_FREE] = (intptr_t)binding->tables.data;
        registers[REGISTER_END] = start + binding->tables.bytes;
        Span code = program->instructions;
        int64_t status = SIZE_LOOP(words_of(code), code.count, registers, binding->unplaced);
        binding->is_filled = !status;
        if (status != NEEDS_MEMORY) return 0;
        TRY(reserve_on_host(context, &binding->tables, 2 * (size_t)(registers[REGISTER_FREE] - start)));
    }
}

/* It ends a Slice, so all that are large enough mean the same. */
static int read_count(Context *context, int64_t slot, int64_t *count) {
    union { int32_t narrow; int64_t wide; } value;
    TRY(fetch(context, slot, &value));
    *count = SLOTS[slot].element_bytes == 4 ? value.narrow : value.wide;
    if (*count > LARGEST_COUNT) *count = LARGEST_COUNT;
    return *count < 0 ? fail(context, HALFSTEP_BAD_VALUE, "A Slice was given a negative end by the data.") : 0;
}

/* Finds a region's program and the shapes of what it writes. Without data, a count is as large as it can be. */
int bind_program(Context *context, const Step *step, Binding *binding, int has_data) {
    int64_t *size = binding->sizes;
    for (int64_t i = 0; i < step->reads.count; i++) {
        int64_t slot = words_of(step->reads)[i], count = LARGEST_COUNT;
        const halfstep_tensor *tensor = context->tensors + slot;
        int is_count = i >= step->reads.count - step->counts;
        if (is_count && has_data) TRY(read_count(context, slot, &count));
        for (int axis = 0; axis < (is_count ? 1 : tensor->rank); axis++, size++) {
            int64_t now = is_count ? count : tensor->shape[axis];
            binding->is_filled &= *size == now;
            *size = now;
        }
    }
    for (int64_t i = 0; !binding->is_filled; i++) {
        if (i == step->programs)
            return fail(context, HALFSTEP_BAD_SHAPE, "The library has no program for these input shapes. %s%s",
                        context->has_state && STATES != 0 ? "They must fit the context's state, until a reset. " : "",
                        "If the model takes them, build the engine with a range that has them, and export it again.");
        binding->arena = NULL;
        TRY(try_program(context, binding, context->programs + step->first_program + i));
    }
    const int64_t *place = words_of(binding->program->places) + 3 * step->reads.count;
    EACH(slot, step->writes, 1) {
        halfstep_tensor *tensor = context->tensors + *slot;
        tensor->rank = SLOTS[*slot].rank;
        copy(tensor->shape, binding->unplaced + place[1] + 1, 8 * tensor->rank);
        place += 3;
    }
    return 0;
}

void link_words(Context *context, Binding *binding) {
    const Program *program = binding->program;
    copy(binding->words, binding->unplaced, 8 * program->table.count);
    EACH(link, program->links, 3)
        binding->words[link[0]] += link[1] == HOME_ARENA ? (intptr_t)context->arena.data
                                                         : linked_address(context, binding, link[1], link[2]);
    binding->arena = context->arena.data;
}

int64_t slot_at(const Step *step, int64_t place) {
    return place < step->reads.count ? words_of(step->reads)[place] : words_of(step->writes)[place - step->reads.count];
}

/* Where a tensor that a region reads or writes lies in the arena or the weights. NULL if in neither. */
char *home_of(Context *context, const Binding *binding, int64_t place) {
    const int64_t *home = words_of(binding->program->places) + 3 * place, offset = binding->unplaced[home[1]];
    if (home[0] == HOME_NOWHERE) return NULL;
    if (home[0] == HOME_ARENA) return context->arena.data + offset;
    return (char *)linked_address(context, binding, home[0], home[2]) + offset;
}
