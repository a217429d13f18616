/* What the library's C files share. They are its plumbing: the kernels, and the loops that launch them and find
   their sizes, are the native code that Python calls too. */
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "records.h"
#include "engine.h"

#define TRY(call) do { int status_ = (call); if (status_) return status_; } while (0)
#define EACH(word, span, stride) \
    for (const int64_t *word = words_of(span), *end_ = word + (span).count; word < end_; word += (stride))
#define NO_MEMORY_FOR_A_CONTEXT "There is no memory for a context."

/* The first slots are the inputs, the state that calls replace, the blocks of caches, and those caches' extents. */
enum { FIRST_BLOCK = INPUTS + STATES, FIRST_EXTENT = FIRST_BLOCK + CACHES, FED = FIRST_EXTENT + CACHES };
enum { MESSAGE_BYTES = 1024 };

typedef struct CONTEXT Context;
typedef struct Device Device;
typedef struct { void *allocated; char *data; size_t bytes; } Block;

/* A region's program, filled in for the sizes of its last call. */
typedef struct {
    const Program *program;
    int is_filled;
    int64_t sizes[MOST_SIZES], *words, *unplaced, *registers;
    const char *arena; /* The one whose addresses `words` has. */
    Block memory, tables;
} Binding;

typedef struct { halfstep_tensor tensor; Block now, next; } State;
typedef struct { int64_t done, most; } Passes;
/* A tensor as runs along one axis: how many, the bytes between their starts, and those of one position. */
typedef struct { int64_t count, pitch, step; } Runs;

struct CONTEXT {
    atomic_flag is_in_use;
    Device *device;
    const Program *programs;
    Block arena, owned[SLOT_COUNT]; /* These and the state's are in the device's memory. */
    Binding bindings[STEP_COUNT];
    Passes passes[STEP_COUNT];
    halfstep_tensor tensors[SLOT_COUNT], *outputs;
    int has_state;
    State states[FED - INPUTS + 1];
    char message[MESSAGE_BYTES];
};

/* interface.c. With no context, the message is the calling thread's. */
__attribute__((format(printf, 3, 4))) int fail(Context *context, int status, const char *format, ...);

/* memory.c */
int reserve_on_host(Context *context, Block *block, size_t bytes);
size_t bytes_of(const halfstep_tensor *tensor, int64_t slot);
Runs runs_of(const halfstep_tensor *tensor, int64_t slot, int64_t axis);
int transfer_runs(Context *context, char *target, int64_t target_pitch, const char *source, int64_t source_pitch,
                  int64_t bytes, int64_t count);
int fetch(Context *context, int64_t slot, void *value);
static inline void copy(void *target, const void *source, size_t bytes) {
    if (bytes && target != source) memcpy(target, source, bytes);
}

/* processor.c */
int check_processor(void);

/* weights.c */
extern const char *weights;
int take_weights(void);
void drop_weights(void);
static inline const int64_t *words_of(Span span) { return (const int64_t *)(weights + span.offset); }

/* checks.c */
int check_shape(Context *context, const halfstep_tensor *tensor, int slot);
int check_buffers(Context *context, const halfstep_tensor *inputs, const halfstep_tensor *outputs);

/* programs.c */
int bind_program(Context *context, const Step *step, Binding *binding, int has_data);
void link_words(Context *context, Binding *binding);
int64_t slot_at(const Step *step, int64_t place);
char *home_of(Context *context, const Binding *binding, int64_t place);

/* state.c */
int take_state(Context *context, const halfstep_tensor *inputs);
int start_state(Context *context);
int make_room_in_caches(Context *context, Binding *binding);
void adopt_state(Context *context);

/* loops.c */
int shape_body(Context *context, const Loop *loop, Passes *passes);
void shape_stacks(Context *context, const Loop *loop, int64_t length);
int take_loop_step(Context *context, int64_t *at);

/* steps.c */
int find_shapes(Context *context, const halfstep_tensor *inputs, halfstep_tensor *outputs);
int run_steps(Context *context, const halfstep_tensor *inputs, halfstep_tensor *outputs, void *cuda_stream);

/* Each device has the rest. `close_device` follows `open_device`, however that went. */
int open_device(Context *context, int threads);
void close_device(Context *context);
/* `end_call` follows a `begin_call` that succeeded. It takes the call's status so far, and gives the final one. */
int begin_call(Context *context, const halfstep_tensor *inputs, const halfstep_tensor *outputs, void *cuda_stream);
int end_call(Context *context, int status);
/* A block that grows loses its contents. */
int reserve_on_device(Context *context, Block *block, size_t bytes);
void release_on_device(Context *context, Block *block);
int fill_with_zeros(Context *context, void *target, size_t bytes);
/* Between any two kinds of memory, in order with the launches. */
int transfer(Context *context, void *target, const void *source, size_t bytes);
int wait_for_device(Context *context);
/* What a link adds to its word, for any Home but the arena. */
intptr_t linked_address(Context *context, const Binding *binding, int64_t home, int64_t number);
/* Runs a region whose tensors all have their memory. */
int launch(Context *context, const Step *step, Binding *binding);
