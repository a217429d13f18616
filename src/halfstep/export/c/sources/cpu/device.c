/* The CPU as a library's device. */
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "context.h"
#include "team.h"

struct Device { Team team; };

static int allowed_cores(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) ? (int)sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&cores);
}

int open_device(Context *context, int threads) {
    int plan = 0, wanted = threads ? threads : allowed_cores();
    while (plan < PLAN_COUNT - 1 && PLAN_THREADS[plan] < wanted) plan++;
    context->programs = PROGRAMS[plan];
    if (!(context->device = malloc(sizeof(Device)))) return fail(NULL, HALFSTEP_NO_MEMORY, NO_MEMORY_FOR_A_CONTEXT);
    return start_team(&context->device->team, wanted < PLAN_THREADS[plan] ? wanted : PLAN_THREADS[plan]);
}

void close_device(Context *context) {
    if (context->device) end_team(&context->device->team);
    free(context->device);
}

int begin_call(Context *context, const halfstep_tensor *inputs, const halfstep_tensor *outputs, void *cuda_stream) {
    return cuda_stream ? fail(context, HALFSTEP_BAD_ARGUMENT, "This library is for a CPU, so it takes no stream.") : 0;
}

int end_call(Context *context, int status) { return status; }

int reserve_on_device(Context *context, Block *block, size_t bytes) { return reserve_on_host(context, block, bytes); }

void release_on_device(Context *context, Block *block) { free(block->allocated); }

int fill_with_zeros(Context *context, void *target, size_t bytes) {
    memset(target, 0, bytes);
    return 0;
}

int transfer(Context *context, void *target, const void *source, size_t bytes) {
    copy(target, source, bytes);
    return 0;
}

int wait_for_device(Context *context) { return 0; }

intptr_t linked_address(Context *context, const Binding *binding, int64_t home, int64_t number) {
    return home == HOME_WEIGHTS ? (intptr_t)(weights + number) : (intptr_t)KERNELS[number];
}

static void limit_threads(int64_t *header, int most) {
    for (int64_t i = 0; i < header[HEADER_COUNT]; i++) {
        int64_t *threads = header + header[HEADER_STEPS] + i * LAUNCH_WORDS + LAUNCH_THREADS;
        if (*threads > most) *threads = most;
    }
}

/* Into the arena for what a region reads, and out of it or the weights for what it writes. */
static void copy_places(Context *context, const Step *step, const Binding *binding, int64_t first, int64_t count) {
    for (int64_t i = first; i < first + count; i++) {
        int64_t slot = slot_at(step, i);
        halfstep_tensor *tensor = context->tensors + slot;
        char *home = home_of(context, binding, i);
        if (home && i < step->reads.count) copy(home, tensor->data, bytes_of(tensor, slot));
        else if (home) copy(tensor->data, home, bytes_of(tensor, slot));
    }
}

int launch(Context *context, const Step *step, Binding *binding) {
    const Program *program = binding->program;
    const int64_t *notes = binding->unplaced + program->notes;
    Team *team = &context->device->team;
    TRY(reserve_on_host(context, &context->arena, notes[0]));
    if (binding->arena != context->arena.data) {
        link_words(context, binding);
        if (program->cpu.has_launches) limit_threads(binding->words, team->size);
    }
    EACH(pair, program->moved, 2)
        binding->words[pair[0]] = binding->unplaced[pair[0]] + (intptr_t)context->tensors[slot_at(step, pair[1])].data;
    copy_places(context, step, binding, 0, step->reads.count);
    const int64_t *reports = memset(context->arena.data, 0, 8 * (1 + program->bad_indices.count)), *report = reports;
    if (program->cpu.has_launches) run_layers(team, binding->words, notes[1] > 1 && team->size > 1);
    EACH(message, program->bad_indices, 1)
        if (*++report) return fail(context, HALFSTEP_BAD_VALUE, "%s", weights + *message);
    if (*reports) {
        const char *message = weights + words_of(program->cpu.overflows)[*reports / 2 - 1];
        return fail(context, HALFSTEP_FP16_OVERFLOW, "%s", message);
    }
    copy_places(context, step, binding, step->reads.count, step->writes.count);
    return 0;
}
