/* Written by halfstep export. Keep lib@name@.so and @name@.weights in one folder. */
#ifndef HALFSTEP_LIBRARY_@name@
#define HALFSTEP_LIBRARY_@name@

#include <stdint.h>

#ifndef HALFSTEP_TYPES
#define HALFSTEP_TYPES
/* Dense, in row-major order. The caller owns the data. */
typedef struct { void *data; int32_t rank; int64_t shape[8]; } halfstep_tensor;
typedef struct { const char *name; const char *type; int32_t element_bytes; int32_t rank; } halfstep_port;
enum {
    HALFSTEP_OK = 0,
    HALFSTEP_BAD_ARGUMENT = 1,
    HALFSTEP_BAD_SHAPE = 2,
    HALFSTEP_BAD_VALUE = 3,
    HALFSTEP_FP16_OVERFLOW = 4,
    HALFSTEP_BAD_WEIGHTS = 5,
    HALFSTEP_WRONG_DEVICE = 6,
    HALFSTEP_NO_MEMORY = 7,
    HALFSTEP_IN_USE = 8,
    HALFSTEP_DRIVER_ERROR = 9
};
#endif

/* The PORTS initialise arrays of halfstep_port. Tensors that the context holds as state are not among them. */
#define @NAME@_INPUT_COUNT @input_count@
#define @NAME@_INPUT_PORTS @input_ports@
#define @NAME@_OUTPUT_COUNT @output_count@
#define @NAME@_OUTPUT_PORTS @output_ports@

#ifdef __cplusplus
extern "C" {
#endif

/* It serves one thread at a time. Contexts share the weights. */
typedef struct @name@_context @name@_context;

/* With 0 threads it uses every core that the process may. A GPU library needs none, and takes the calling thread's
   current CUDA context, or else the first GPU. After a failure, *context is NULL. */
int @name@_create(int threads, @name@_context **context);
/* Sets each output's rank and shape, or their bounds if the data decides. It reads no data. */
int @name@_output_shapes(@name@_context *context, const halfstep_tensor *inputs, halfstep_tensor *outputs);
/* Each output's shape says how much room it has, and becomes that of the result. With a NULL cuda_stream it returns
   when the results are there. Given a stream and the GPU's memory, a GPU library may return once its work is queued. */
int @name@_run(@name@_context *context, const halfstep_tensor *inputs, halfstep_tensor *outputs, void *cuda_stream);
/* The state starts again, empty or at zero. */
int @name@_reset(@name@_context *context);
/* Why the context's last call failed. For NULL, why this thread's last call without a context did. */
const char *@name@_error(@name@_context *context);
void @name@_destroy(@name@_context *context);

#ifdef __cplusplus
}
#endif
#endif
