/* The plumbing of an exported engine: threads, mapped weights and checks.
   The kernels, the layer loop and the size loop are the native code that Python calls too. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#else
#include <sys/auxv.h>
#endif

#include "records.h"
#include "engine.h"

#define TRY(call) do { int status_ = (call); if (status_) return status_; } while (0)
#define EACH(word, span, stride) \
    for (const int64_t *word = words_of(span), *end_ = word + (span).count; word < end_; word += (stride))

enum { MESSAGE_BYTES = 1024, ALIGNMENT = 4096, HUGE_PAGE = 2 << 20, FED = INPUTS + STATES };

typedef struct { void *allocated; char *data; size_t bytes; } Block;

/* A region's program, filled in for the sizes of its last call. */
typedef struct {
    const Program *program;
    int is_filled;
    int64_t sizes[MOST_SIZES], *unplaced, *words, *registers;
    const char *arena; /* The one whose addresses `words` has. */
    Block memory, tables;
} Binding;

typedef struct { struct Team *team; int64_t number; pthread_t handle; } Worker;

typedef struct Team {
    Block words;
    Worker *workers;
    int size, is_ending;
    unsigned wakes;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t alarm;
} Team;

typedef struct { halfstep_tensor tensor; Block now, next; } State;

struct CONTEXT {
    atomic_flag is_in_use;
    const Program *programs;
    Team team;
    Block arena, owned[SLOT_COUNT];
    Binding bindings[STEP_COUNT];
    halfstep_tensor tensors[SLOT_COUNT], *outputs;
    int has_state;
    State states[STATES + 1];
    char message[MESSAGE_BYTES];
};
typedef struct CONTEXT Context;

static _Thread_local char lone_message[MESSAGE_BYTES];

__attribute__((format(printf, 3, 4))) static int fail(Context *context, int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context ? context->message : lone_message, MESSAGE_BYTES, format, arguments);
    va_end(arguments);
    return status;
}

/* A block that grows loses its contents. It takes twice as much, as pages that are never touched cost nothing. */
static int reserve(Context *context, Block *block, size_t bytes) {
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

/* The processor. */

#ifdef __x86_64__
static int has_feature(const Feature *feature) {
    unsigned words[4];
    return __get_cpuid_count(feature->leaf, feature->subleaf, words, words + 1, words + 2, words + 3) &&
           words[feature->word] >> feature->bit & 1;
}

static int are_registers_enabled(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned low = 0, high;
    if (SAVED_REGISTERS != 0) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    if ((low & SAVED_REGISTERS) != SAVED_REGISTERS) return 0;
    return !(SAVED_REGISTERS >> TILE_DATA & 1) || !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}
#else
static int has_feature(const Feature *feature) { return getauxval(AT_HWCAP) >> feature->bit & 1; }
static int are_registers_enabled(void) { return 1; }
#endif

static int check_processor(void) {
    const char *format = "This library is for %s, and %s %s. Export the engine with another --target.";
    for (const Feature *feature = FEATURES; feature->name; feature++)
        if (!has_feature(feature))
            return fail(NULL, HALFSTEP_WRONG_DEVICE, format, TARGET, "this processor lacks", feature->name);
    if (are_registers_enabled()) return 0;
    return fail(NULL, HALFSTEP_WRONG_DEVICE, format, TARGET, "the system has not enabled", "its registers");
}

/* The weights, which are mapped while any context exists. */

static pthread_mutex_t weights_lock = PTHREAD_MUTEX_INITIALIZER;
static char folder[PATH_MAX];
static const char *weights;
static int weights_users;

static const int64_t *words_of(Span span) { return (const int64_t *)(weights + span.offset); }

/* As the library loads, since its path may be relative to a working folder that later changes. */
__attribute__((constructor)) static void find_folder(void) {
    Dl_info library;
    if (dladdr(folder, &library) && realpath(library.dli_fname, folder)) *strrchr(folder, '/') = 0;
}

/* As in weights.py. It reads the file and not the mapping, so that weights which no call needs take no memory. */
static int is_intact(int file) {
    uint64_t words[2048], sum = 0, factor = 1;
    for (int64_t offset = 0; offset < WEIGHTS_BYTES;) {
        ssize_t count = pread(file, words, sizeof words, offset) / 8;
        if (count <= 0) return 0;
        for (ssize_t i = 0; i < count; i++, factor += 2) sum += (words[i] ^ words[i] >> 32) * factor;
        offset += 8 * count;
    }
    return sum == (uint64_t)CHECKSUM;
}

static int map_file(int file, const char *path) {
    const char *advice = "Copy the file that was exported with this library.";
    char stamp[sizeof STAMP];
    struct stat facts;
    if (fstat(file, &facts) || read(file, stamp, sizeof stamp) != sizeof stamp || memcmp(stamp, STAMP, sizeof stamp))
        return fail(NULL, HALFSTEP_BAD_WEIGHTS, "%s does not hold this library's weights. %s", path, advice);
    if (facts.st_size != WEIGHTS_BYTES)
        return fail(NULL, HALFSTEP_BAD_WEIGHTS, "%s has %lld bytes, not %lld. %s", path, (long long)facts.st_size,
                    (long long)WEIGHTS_BYTES, advice);
    if (!is_intact(file)) return fail(NULL, HALFSTEP_BAD_WEIGHTS, "%s is damaged. %s", path, advice);
    void *mapped = mmap(NULL, WEIGHTS_BYTES, PROT_READ, MAP_PRIVATE, file, 0);
    if (mapped == MAP_FAILED) return fail(NULL, HALFSTEP_NO_MEMORY, "Cannot map %s: %s.", path, strerror(errno));
    madvise(mapped, WEIGHTS_BYTES, MADV_HUGEPAGE);
    weights = mapped;
    return 0;
}

static int map_weights(void) {
    char path[sizeof folder + sizeof WEIGHTS_NAME];
    snprintf(path, sizeof path, "%s/%s", folder, WEIGHTS_NAME);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return fail(NULL, HALFSTEP_BAD_WEIGHTS, "Cannot read %s: %s. Keep it beside the library.", path,
                    strerror(errno));
    int status = map_file(file, path);
    close(file);
    return status;
}

static int take_weights(void) {
    pthread_mutex_lock(&weights_lock);
    int status = weights_users ? 0 : map_weights();
    weights_users += !status;
    pthread_mutex_unlock(&weights_lock);
    return status;
}

static void drop_weights(void) {
    pthread_mutex_lock(&weights_lock);
    if (!--weights_users) munmap((void *)weights, WEIGHTS_BYTES);
    pthread_mutex_unlock(&weights_lock);
}

/* Threads. Workers spin in the worker loop while there is work and briefly after, and then sleep here. */

static int64_t *shared_words(Team *team) { return (int64_t *)team->words.data; }
static _Atomic int64_t *busy_word(Team *team) { return (_Atomic int64_t *)shared_words(team) + TEAM_BUSY; }

static void *serve(void *argument) {
    Worker *worker = argument;
    Team *team = worker->team;
    for (;;) {
        pthread_mutex_lock(&team->lock);
        team->sleepers++;
        for (unsigned seen = team->wakes; seen == team->wakes && !team->is_ending && !*busy_word(team);)
            pthread_cond_wait(&team->alarm, &team->lock);
        team->sleepers--;
        int is_ending = team->is_ending;
        pthread_mutex_unlock(&team->lock);
        if (is_ending) return NULL;
        WORKER_LOOP(shared_words(team), worker->number);
    }
}

static void wake(Team *team, int is_ending) {
    pthread_mutex_lock(&team->lock);
    team->wakes++;
    team->is_ending = is_ending;
    pthread_cond_broadcast(&team->alarm);
    pthread_mutex_unlock(&team->lock);
}

/* If the system allows fewer threads, the team is smaller. Signals go to the program's own threads. */
static int start_team(Team *team, int size) {
    *team = (Team){.size = 1, .lock = PTHREAD_MUTEX_INITIALIZER, .alarm = PTHREAD_COND_INITIALIZER};
    TRY(reserve(NULL, &team->words, 8 * TEAM_WORDS + size * sizeof(Worker)));
    team->workers = (Worker *)(shared_words(team) + TEAM_WORDS);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; team->size < size; team->size++) {
        Worker *worker = team->workers + team->size;
        *worker = (Worker){.team = team, .number = team->size};
        if (pthread_create(&worker->handle, NULL, serve, worker)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    shared_words(team)[TEAM_SIZE] = team->size;
    return 0;
}

static void end_team(Team *team) {
    wake(team, 1);
    for (int number = 1; number < team->size; number++) pthread_join(team->workers[number].handle, NULL);
    free(team->words.allocated);
}

static void run_layers(Team *team, int64_t *header, int is_parallel) {
    if (is_parallel) {
        *busy_word(team) = 1;
        if (team->sleepers) wake(team, 0);
    }
    for (int64_t cursor = 0; (cursor = CALLER_LOOP(header, is_parallel ? shared_words(team) : NULL, cursor));) {}
    if (is_parallel) *busy_word(team) = 0;
}

/* Tensors. */

/* SIZE_MAX if a size is negative, or there are too many. */
static size_t bytes_of(const halfstep_tensor *tensor, int64_t slot) {
    int64_t bytes = SLOTS[slot].element_bytes;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] < 0 || __builtin_mul_overflow(bytes, tensor->shape[axis], &bytes)) return SIZE_MAX;
    return bytes;
}

static void copy(void *target, const void *source, size_t bytes) {
    if (bytes && target != source) memcpy(target, source, bytes);
}

static int check_shape(Context *context, const halfstep_tensor *tensor, int slot) {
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

static int check_buffers(Context *context, const halfstep_tensor *inputs, const halfstep_tensor *outputs) {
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

/* The slots of the inputs and the state. State that has not begun gets its shape, and no data yet. */
static int take_inputs(Context *context, const halfstep_tensor *inputs) {
    for (int slot = 0; slot < FED; slot++) {
        halfstep_tensor *tensor = context->tensors + slot;
        *tensor = slot < INPUTS ? inputs[slot] : context->states[slot - INPUTS].tensor;
        if (slot >= INPUTS && !context->has_state) {
            tensor->rank = SLOTS[slot].rank;
            for (int axis = 0; axis < tensor->rank; axis++) {
                int64_t start = LIMITS[slot].start[axis];
                tensor->shape[axis] = start >= 0 ? start : inputs[~start / MOST_RANK].shape[~start % MOST_RANK];
            }
        }
        TRY(check_shape(context, tensor, slot));
    }
    return 0;
}

static int start_state(Context *context) {
    for (int slot = INPUTS; slot < FED; slot++) {
        Block *block = &context->states[slot - INPUTS].now;
        size_t bytes = bytes_of(context->tensors + slot, slot);
        TRY(reserve(context, block, bytes));
        context->tensors[slot].data = memset(block->data, 0, bytes);
    }
    return 0;
}

/* Where a tensor is to be written: to the caller's output, to the next state, or else to its slot's own memory. */
static int find_room(Context *context, int64_t slot, int64_t result, void **room) {
    size_t bytes = bytes_of(context->tensors + slot, slot);
    if (result < 0 || result >= OUTPUTS) {
        Block *block = result < 0 ? context->owned + slot : &context->states[result - OUTPUTS].next;
        TRY(reserve(context, block, bytes));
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

/* Programs. */

static int load_program(Context *context, Binding *binding, const Program *program) {
    binding->program = NULL;
    TRY(reserve(context, &binding->memory, 8 * (2 * program->table.count + program->registers.count)));
    binding->unplaced = (int64_t *)binding->memory.data;
    binding->words = binding->unplaced + program->table.count;
    binding->registers = binding->words + program->table.count;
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
        TRY(reserve(context, &binding->tables, 2 * (size_t)(registers[REGISTER_FREE] - start)));
    }
}

/* It ends a Slice, so all that are large enough mean the same. */
static int64_t count_in(const halfstep_tensor *tensor, int64_t slot) {
    int64_t count = SLOTS[slot].element_bytes == 4 ? *(int32_t *)tensor->data : *(int64_t *)tensor->data;
    return count < LARGEST_COUNT ? count : LARGEST_COUNT;
}

/* Finds a region's program and the shapes of what it writes. Without data, a count is as large as it can be. */
static int bind(Context *context, const Step *step, Binding *binding, int has_data) {
    int64_t *size = binding->sizes;
    for (int64_t i = 0; i < step->reads.count; i++) {
        int64_t slot = words_of(step->reads)[i];
        const halfstep_tensor *tensor = context->tensors + slot;
        int is_count = i >= step->reads.count - step->counts;
        int64_t count = is_count && has_data ? count_in(tensor, slot) : LARGEST_COUNT;
        for (int axis = 0; axis < (is_count ? 1 : tensor->rank); axis++, size++) {
            int64_t now = is_count ? count : tensor->shape[axis];
            binding->is_filled &= *size == now;
            *size = now;
        }
        if (count < 0) return fail(context, HALFSTEP_BAD_VALUE, "A Slice was given a negative end by the data.");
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

static void link_words(Context *context, Binding *binding) {
    const Program *program = binding->program;
    int64_t *words = binding->words;
    copy(words, binding->unplaced, 8 * program->table.count);
    EACH(link, program->links, 3)
        words[link[0]] += link[1] == HOME_ARENA     ? (intptr_t)context->arena.data
                          : link[1] == HOME_WEIGHTS ? (intptr_t)(weights + link[2])
                                                    : (intptr_t)KERNELS[link[2]];
    for (int64_t i = 0; program->has_launches && i < words[HEADER_COUNT]; i++) {
        int64_t *threads = words + words[HEADER_STEPS] + i * LAUNCH_WORDS + LAUNCH_THREADS;
        if (*threads > context->team.size) *threads = context->team.size;
    }
    binding->arena = context->arena.data;
}

static int64_t slot_at(const Step *step, int64_t place) {
    return place < step->reads.count ? words_of(step->reads)[place] : words_of(step->writes)[place - step->reads.count];
}

/* Into the arena for what a region reads, and out of it or the weights for what it writes. */
static void copy_places(Context *context, const Step *step, const Binding *binding, int64_t first, int64_t count) {
    for (int64_t i = first; i < first + count; i++) {
        const int64_t *place = words_of(binding->program->places) + 3 * i, slot = slot_at(step, i);
        if (place[0] != HOME_ARENA && place[0] != HOME_WEIGHTS) continue;
        char *home = place[0] == HOME_ARENA ? context->arena.data : (char *)weights + place[2];
        halfstep_tensor *tensor = context->tensors + slot;
        home += binding->unplaced[place[1]];
        if (i < step->reads.count) copy(home, tensor->data, bytes_of(tensor, slot));
        else copy(tensor->data, home, bytes_of(tensor, slot));
    }
}

static int launch(Context *context, const Step *step, Binding *binding) {
    const Program *program = binding->program;
    const int64_t *notes = binding->unplaced + program->notes;
    TRY(reserve(context, &context->arena, notes[0]));
    if (binding->arena != context->arena.data) link_words(context, binding);
    EACH(slot, step->writes, 1) TRY(find_room(context, *slot, SLOTS[*slot].result, &context->tensors[*slot].data));
    EACH(pair, program->moved, 2)
        binding->words[pair[0]] = binding->unplaced[pair[0]] + (intptr_t)context->tensors[slot_at(step, pair[1])].data;
    copy_places(context, step, binding, 0, step->reads.count);
    const int64_t *reports = memset(context->arena.data, 0, 8 * (1 + program->bad_indices.count)), *report = reports;
    if (program->has_launches) run_layers(&context->team, binding->words, notes[1] > 1 && context->team.size > 1);
    EACH(message, program->bad_indices, 1)
        if (*++report) return fail(context, HALFSTEP_BAD_VALUE, "%s", weights + *message);
    if (*reports)
        return fail(context, HALFSTEP_FP16_OVERFLOW, "%s", weights + words_of(program->overflows)[*reports / 2 - 1]);
    copy_places(context, step, binding, step->reads.count, step->writes.count);
    return 0;
}

/* Steps. */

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
        else TRY(bind(context, step, context->bindings + at, 0));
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

static int take_steps(Context *context) {
    for (int64_t at = 0; at < STEP_COUNT;) {
        const Step *step = STEPS + at;
        if (step->kind == KIND_REGION) {
            TRY(bind(context, step, context->bindings + at, 1));
            TRY(launch(context, step, context->bindings + at++));
        } else if (step->kind == KIND_JOIN) {
            join(context, step);
            at = step->target;
        } else {
            int64_t slot = *words_of(step->reads);
            if (bytes_of(context->tensors + slot, slot) != 1)
                return fail(context, HALFSTEP_BAD_SHAPE, "An If needs one number as its condition.");
            at = *(char *)context->tensors[slot].data ? at + 1 : step->target;
        }
    }
    return 0;
}

/* The outputs' shapes and the state change only once nothing can fail. */
static int deliver(Context *context) {
    for (int i = 0; i < OUTPUTS + STATES; i++) {
        const halfstep_tensor *tensor = context->tensors + RESULTS[i];
        void *room = NULL;
        TRY(find_room(context, RESULTS[i], i, &room));
        copy(room, tensor->data, bytes_of(tensor, RESULTS[i]));
    }
    for (int i = 0; i < OUTPUTS; i++)
        copy(context->outputs[i].shape, context->tensors[RESULTS[i]].shape, 8 * context->outputs[i].rank);
    for (int i = 0; i < STATES; i++) {
        State *state = context->states + i;
        *state = (State){context->tensors[RESULTS[OUTPUTS + i]], state->next, state->now};
        state->tensor.data = state->now.data;
    }
    context->has_state = 1;
    return 0;
}

static int find_shapes(Context *context, const halfstep_tensor *inputs, halfstep_tensor *outputs) {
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

static int call(Context *context, const halfstep_tensor *inputs, halfstep_tensor *outputs, void *cuda_stream) {
    if (!inputs || !outputs) return fail(context, HALFSTEP_BAD_ARGUMENT, "The inputs or the outputs are null.");
    if (cuda_stream) return fail(context, HALFSTEP_BAD_ARGUMENT, "This library is for a CPU, so it takes no stream.");
    TRY(take_inputs(context, inputs));
    TRY(check_buffers(context, inputs, outputs));
    if (!context->has_state) TRY(start_state(context));
    context->outputs = outputs;
    TRY(take_steps(context));
    return deliver(context);
}

/* The interface. */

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

static int allowed_cores(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) ? (int)sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&cores);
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
        return fail(NULL, HALFSTEP_NO_MEMORY, "There is no memory for a context.");
    }
    int plan = 0, wanted = threads ? threads : allowed_cores();
    while (plan < PLAN_COUNT - 1 && PLAN_THREADS[plan] < wanted) plan++;
    context->programs = PROGRAMS[plan];
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        if (!SLOTS[slot].constant) continue;
        halfstep_tensor *tensor = context->tensors + slot;
        *tensor = (halfstep_tensor){(char *)weights + SLOTS[slot].constant + 8 * MOST_RANK, SLOTS[slot].rank, {0}};
        copy(tensor->shape, weights + SLOTS[slot].constant, 8 * MOST_RANK);
    }
    int status = start_team(&context->team, wanted < PLAN_THREADS[plan] ? wanted : PLAN_THREADS[plan]);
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
    return leave(context, call(context, inputs, outputs, cuda_stream));
}

int PUBLIC(reset)(Context *context) {
    TRY(enter(context));
    context->has_state = 0;
    return leave(context, 0);
}

const char *PUBLIC(error)(Context *context) { return context ? context->message : lone_message; }

void PUBLIC(destroy)(Context *context) {
    if (!context) return;
    end_team(&context->team);
    free(context->arena.allocated);
    for (int i = 0; i < SLOT_COUNT; i++) free(context->owned[i].allocated);
    for (int i = 0; i < STEP_COUNT; i++) {
        free(context->bindings[i].memory.allocated);
        free(context->bindings[i].tables.allocated);
    }
    for (int i = 0; i < STATES; i++) {
        free(context->states[i].now.allocated);
        free(context->states[i].next.allocated);
    }
    free(context);
    drop_weights();
}
