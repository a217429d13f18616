/* An operator library with com.example::Square. ONNX Runtime's wheel has no headers, so this calls version 8 of its
   C API by the functions' positions, which never change. */
#include <stddef.h>
#include <stdint.h>

enum {
    NEW_DOMAIN = 26, ADD_TO_DOMAIN = 27, ADD_DOMAIN = 28, DATA = 51, RANK = 61, SIZES = 62, COUNT = 64,
    TYPE_AND_SHAPE = 65, INPUT = 90, OUTPUT = 91, RELEASE_TYPE_AND_SHAPE = 99
};
static void *const *api;
#define CALL(position, types) ((void *(*) types) api[position])

static void *create(const void *op, const void *table, const void *info) { return (void *) op; }
static const char *name(const void *op) { return "Square"; }
static const char *provider(const void *op) { return NULL; }
static int float32(const void *op, size_t index) { return 1; }
static size_t one(const void *op) { return 1; }
static int required(const void *op, size_t index) { return 0; }
static void destroy(void *kernel) {}

static void compute(void *kernel, void *context) {
    void *input, *output, *info;
    size_t rank, count;
    int64_t sizes[8];
    float *x, *y;
    CALL(INPUT, (void *, size_t, void *))(context, 0, &input);
    CALL(TYPE_AND_SHAPE, (void *, void *))(input, &info);
    CALL(RANK, (void *, void *))(info, &rank);
    CALL(SIZES, (void *, void *, size_t))(info, sizes, rank);
    CALL(COUNT, (void *, void *))(info, &count);
    CALL(RELEASE_TYPE_AND_SHAPE, (void *))(info);
    CALL(OUTPUT, (void *, size_t, void *, size_t, void *))(context, 0, sizes, rank, &output);
    CALL(DATA, (void *, void *))(input, &x);
    CALL(DATA, (void *, void *))(output, &y);
    for (size_t at = 0; at < count; at++) y[at] = x[at] * x[at];
}

static struct {
    uint32_t version;
    void *functions[64];
} square = {8, {create, name, provider, float32, one, float32, one, compute, destroy, required, required}};

void *RegisterCustomOps(void *options, void *const *(*const *get_api)(uint32_t)) {
    void *domain;
    api = (*get_api)(8);
    CALL(NEW_DOMAIN, (const char *, void *))("com.example", &domain);
    CALL(ADD_TO_DOMAIN, (void *, void *))(domain, &square);
    return CALL(ADD_DOMAIN, (void *, void *))(options, domain);
}
