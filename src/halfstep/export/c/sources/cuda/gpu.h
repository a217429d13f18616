/* What the GPU's C files share. */
#include "context.h"
#include "driver.h"

/* It returns from the caller if the driver fails. */
#define DRIVER(context, function, ...) TRY(checked(context, #function, driver.function(__VA_ARGS__)))
#define AS_MEMBER(name, ...) CUresult (*name)(__VA_ARGS__);

/* The weights and kernels in one CUDA context. The library's contexts there share them. */
typedef struct Gpu {
    struct Gpu *next;
    int users, has_retained;
    CUcontext handle;
    CUdevice ordinal;
    CUdeviceptr weights;
    CUmodule modules[BINARY_COUNT + 1];
    CUfunction functions[BINARY_COUNT + 1];
} Gpu;

/* Some input shapes of a region, with caches of any lengths at which the same kernels run. */
typedef struct { const Program *program; int64_t sizes[MOST_SIZES], switches[MOST_SWITCHES / 64 + 1]; } Key;

typedef struct {
    Key key;
    int64_t visits, last_visit;
    struct Graph *graphs[MOST_STAGES + 1];
} Visited;

typedef struct { Visited shapes[MOST_SHAPES], *current; int64_t visits; } Visits;

/* driver.c */
extern struct Driver { DRIVER_FUNCTIONS(AS_MEMBER) } driver;
extern void *table_functions[];
int open_driver(void);
int checked(Context *context, const char *function, CUresult result);
int make_calls(Context *context, int64_t *words, const int64_t *positions, int64_t count);

/* loading.c */
int take_gpu(Gpu **taken);
void drop_gpu(Gpu *gpu);

/* graphs.c */
Visited *visit(Visits *visits, const Binding *binding, int has_changed);
void forget_shapes(Visits *visits);
int make_graph(Context *context, const Binding *binding, const int64_t *stage, struct Graph **made);
int launch_graph(Context *context, const Binding *binding, const int64_t *stage, struct Graph **graph, CUstream stream);
