/* Runs the engine once on zeros, and prints the shape of each output. */
#include <stdio.h>
#include <stdlib.h>

#include "@name@.h"

static const halfstep_port input_ports[] = @NAME@_INPUT_PORTS, output_ports[] = @NAME@_OUTPUT_PORTS;

static void allocate(halfstep_tensor *tensor, const halfstep_port *port) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) count *= (size_t)tensor->shape[axis];
    tensor->data = calloc(count, (size_t)port->element_bytes);
}

int main(void) {
    halfstep_tensor inputs[@NAME@_INPUT_COUNT] = @example_inputs@;
    halfstep_tensor outputs[@NAME@_OUTPUT_COUNT] = {{NULL, 0, {0}}};
    @name@_context *context;
    int status = @name@_create(0, &context);
    if (!status) status = @name@_output_shapes(context, inputs, outputs);
    if (!status) {
        for (int i = 0; i < @NAME@_INPUT_COUNT; i++) allocate(&inputs[i], &input_ports[i]);
        for (int i = 0; i < @NAME@_OUTPUT_COUNT; i++) allocate(&outputs[i], &output_ports[i]);
        status = @name@_run(context, inputs, outputs, NULL);
    }
    if (status) fprintf(stderr, "%s\n", @name@_error(context));
    for (int i = 0; !status && i < @NAME@_OUTPUT_COUNT; i++) {
        printf("%s: %s", output_ports[i].name, output_ports[i].type);
        for (int axis = 0; axis < outputs[i].rank; axis++) printf("[%lld]", (long long)outputs[i].shape[axis]);
        printf("\n");
    }
    for (int i = 0; i < @NAME@_INPUT_COUNT; i++) free(inputs[i].data);
    for (int i = 0; i < @NAME@_OUTPUT_COUNT; i++) free(outputs[i].data);
    @name@_destroy(context);
    return status;
}
