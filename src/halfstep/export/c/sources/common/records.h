/* What an export tells the library's C files about its engine. records.py writes these. */
#include <stdint.h>

enum { MOST_RANK = 8 };

/* 64-bit words in the weights file. */
typedef struct { int64_t offset, count; } Span;

typedef struct {
    int64_t has_launches;
    Span overflows;    /* The offset of a message for each layer, counted from the last. */
} CpuLaunches;

typedef struct {
    Span calls;        /* The positions of the driver calls that encode descriptors and launch kernels, in order. */
    Span launches;     /* The position of a graph's node, and the first and the last of its `calls`. */
    Span stages;       /* The first of a graph's `launches`, their count, and whether it ends the checks of indices. */
    Span movable;      /* The places that kernels can use where the caller has them. */
    Span watched;      /* One of `launches`, and the position of a word of it that changes between a graph's runs. */
    Span steady;       /* Those of the sizes that tell graphs apart. The others follow a cache's length. */
    Span switches;     /* The positions of the words that say whether a launch is made, where that follows a length. */
    Span uploads;      /* The positions of the calls that copy tables to the arena. */
    Span arguments;    /* And of the one, if any, that copies the arguments which kernels read from memory. */
    Span streams;      /* The positions of the words that hold the stream. */
    int64_t is_exact, has_verdict, can_spoil_outputs;
} CudaLaunches;

/* A launch table for some input shapes and one count of threads, with the size program that fills it in. A place is
   the number of one of its inputs and outputs. On a GPU one more follows them, for the report of an overflow. */
typedef struct {
    Span sizes;        /* Of all the inputs in a row, with -1 where the size program takes the size. */
    Span table;        /* It has offsets in place of addresses. */
    Span links;        /* A word's position, its Home, and an offset in the weights or a function's number. */
    Span moved;        /* A word's position, and the place into which it points. */
    Span places;       /* For each input and output: its Home, the position of its notes, an offset in the weights. */
    Span instructions;
    Span registers;
    Span constants;    /* A register, and the offset in the weights of the array whose address it holds. */
    Span given;        /* A register, and which of the sizes it holds. */
    Span bad_indices;  /* The offset of a message for each word in which a kernel reports one. */
    int64_t notes;     /* The position of the arena's size. On a CPU, the most threads of any launch follow it. */
    int64_t lengths;   /* The position of each block of caches' length after the call. */
    union { CpuLaunches cpu; CudaLaunches cuda; };
} Program;

/* A Loop or a Scan. It names tensors by their slots, and one that it lacks by -1. */
enum { START, BODY_INPUT, BODY_OUTPUT, FINAL, CARRIED_WORDS };
enum { WHOLE, SLICE, AXIS, IS_BACKWARDS, SLICED_WORDS };
typedef struct {
    int64_t count, first_condition, next_condition, counter;
    int64_t most_passes; /* Of a Loop, as far as is known without data. */
    int64_t name;        /* Its offset in the weights. */
    Span carried, scanned, stacked;
} Loop;

typedef struct {
    int64_t kind;
    int64_t target;    /* Where a JOIN goes on, and a BRANCH if it is false. An ENTER's REPEAT, and a REPEAT's ENTER. */
    Span reads, writes;
    int64_t counts;    /* So many of a REGION's last reads hold a size. */
    int64_t first_program, programs;
    Loop loop;         /* An ENTER's. */
} Step;

/* A tensor that passes between steps. */
typedef struct {
    int64_t element_bytes, rank;
    int64_t result;    /* Which of RESULTS a region writes when it writes this, or -1. */
    int64_t constant;  /* The offset in the weights of its shape, which its elements follow, or 0. */
} Slot;

/* For an input or a tensor of state. State starts with each size of `start`, or for -1 - n with the inputs' nth. */
typedef struct {
    const char *name;
    int64_t least[MOST_RANK], most[MOST_RANK], start[MOST_RANK];
} Limits;

/* A bit of CPUID, or of AT_HWCAP. */
typedef struct { const char *name; unsigned leaf, subleaf, word, bit; } Feature;

/* A GPU's kernel. The first two are offsets in the weights. */
typedef struct { int64_t cubin, name, shared_bytes; } Binary;

typedef void Kernel(int64_t arguments, int64_t task, int64_t scratch);
typedef int64_t CallerLoop(int64_t *header, int64_t *team, int64_t cursor);
typedef void WorkerLoop(int64_t *team, int64_t thread);
typedef int64_t ForeignLoop(int64_t *words, const int64_t *positions, int64_t count);
typedef int64_t SizeLoop(const int64_t *instructions, int64_t count, int64_t *registers, int64_t *output);
