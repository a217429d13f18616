/* Makes the calls in a file on an exported library, and writes their results to another. It is C and C++.

   usage: driver THREADS CALLS RESULTS [SECONDS]

   A tensor in either file is its rank, its 8 sizes and its data. Each result starts with the call's status.
   With SECONDS it repeats the calls for so long. It then prints the clock at its first result, the median seconds of a
   pass, and its peak memory in KiB. Built with ON_GPU, it uses a stream and device buffers of its own. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "library.h" /* It includes the library's header, and defines LIBRARY(x) and UPPER(x) to add its prefix. */
#include "c_memory.h"

enum { INPUTS = UPPER(INPUT_COUNT), OUTPUTS = UPPER(OUTPUT_COUNT), MOST_CALLS = 1024, MOST_PASSES = 100000 };
static const halfstep_port input_ports[] = UPPER(INPUT_PORTS), output_ports[] = UPPER(OUTPUT_PORTS);
static halfstep_tensor inputs[MOST_CALLS][INPUTS], rooms[MOST_CALLS][OUTPUTS], outputs[OUTPUTS];
static double passes[MOST_PASSES];

static size_t bytes_of(const halfstep_tensor *tensor, const halfstep_port *port) {
    size_t bytes = (size_t)port->element_bytes;
    for (int axis = 0; axis < tensor->rank; axis++) bytes *= (size_t)tensor->shape[axis];
    return bytes;
}

static int read_call(FILE *file, halfstep_tensor *tensors) {
    for (int i = 0; i < INPUTS; i++) {
        if (fread(&tensors[i].rank, 4, 1, file) != 1 || fread(tensors[i].shape, 8, 8, file) != 8) return 0;
        size_t bytes = bytes_of(tensors + i, input_ports + i);
        void *data = malloc(bytes);
        if (fread(data, 1, bytes, file) != bytes) return 0;
        tensors[i].data = to_device(data, bytes);
    }
    return 1;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static long peak_kib(void) {
    char line[256];
    long peak = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status) && sscanf(line, "VmHWM: %ld", &peak) != 1) {}
    fclose(status);
    return peak;
}

static int run(LIBRARY(context) *context, int call) {
    memcpy(outputs, rooms[call], sizeof outputs);
    return LIBRARY(run)(context, inputs[call], outputs, stream);
}

int main(int count, char **arguments) {
    LIBRARY(context) *context;
    start_device();
    int calls = 0, done = 0, status = LIBRARY(create)(atoi(arguments[1]), &context);
    if (status) {
        fprintf(stderr, "%s\n", LIBRARY(error)(context));
        return status;
    }
    FILE *given = fopen(arguments[2], "rb"), *results = fopen(arguments[3], "wb");
    double first = 0;
    for (; calls < MOST_CALLS && read_call(given, inputs[calls]); calls++) {
        status = LIBRARY(output_shapes)(context, inputs[calls], rooms[calls]);
        for (int i = 0; i < OUTPUTS; i++)
            rooms[calls][i].data = allocate(bytes_of(rooms[calls] + i, output_ports + i));
        if (!status) status = run(context, calls);
        wait_for_device();
        if (!calls) first = now();
        if (status) fprintf(stderr, "%s\n", LIBRARY(error)(context));
        fwrite(&status, 4, 1, results);
        for (int i = 0; !status && i < OUTPUTS; i++) {
            fwrite(&outputs[i].rank, 4, 1, results);
            fwrite(outputs[i].shape, 8, 8, results);
            write_data(outputs[i].data, bytes_of(outputs + i, output_ports + i), results);
        }
    }
    fclose(given);
    fclose(results);
    for (double end = now() + (count > 4 ? atof(arguments[4]) : -1); now() < end && done < MOST_PASSES; done++) {
        double start = now();
        for (int queued = 0; queued < PASSES_IN_A_QUEUE; queued++) {
            LIBRARY(reset)(context);
            for (int call = 0; call < calls; call++)
                if (run(context, call)) return 100;
        }
        wait_for_device();
        passes[done] = (now() - start) / (double)PASSES_IN_A_QUEUE;
    }
    qsort(passes, (size_t)done, sizeof *passes, ascending);
    if (done) printf("%.6f %.9f %ld\n", first, passes[done / 2], peak_kib());
    for (int call = 0; call < calls; call++) {
        for (int i = 0; i < INPUTS; i++) release(inputs[call][i].data);
        for (int i = 0; i < OUTPUTS; i++) release(rooms[call][i].data);
    }
    LIBRARY(destroy)(context);
    end_device();
    return 0;
}
