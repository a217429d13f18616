/* Opens the CUDA driver, makes a launch table's calls, and explains failures. */
#include <dlfcn.h>

#include "gpu.h"

enum { TABLE_FUNCTION_COUNT = sizeof TABLE_FUNCTIONS / sizeof *TABLE_FUNCTIONS };

struct Driver driver;
void *table_functions[TABLE_FUNCTION_COUNT];
static int is_open;

static int find_function(void *library, const char *name, void *pointer) {
    void *address = dlsym(library, name);
    memcpy(pointer, &address, sizeof address);
    return address ? 0 : fail(NULL, HALFSTEP_WRONG_DEVICE, "The NVIDIA driver has no %s. Update it.", name);
}

static int check_version(void) {
    int version = 0;
    CUresult result = driver.cuDriverGetVersion(&version);
    if (result) return checked(NULL, "cuDriverGetVersion", result), HALFSTEP_WRONG_DEVICE;
    if (version >= OLDEST_DRIVER) return 0;
    return fail(NULL, HALFSTEP_WRONG_DEVICE, "The NVIDIA driver is for CUDA %d.%d, and this library needs %d.%d. %s",
                version / 1000, version % 1000 / 10, OLDEST_DRIVER / 1000, OLDEST_DRIVER % 1000 / 10, DRIVER_ADVICE);
}

/* The driver is never closed, as its threads outlive its contexts. */
int open_driver(void) {
    if (is_open) return 0;
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        return fail(NULL, HALFSTEP_WRONG_DEVICE, "This library is for %s, and there is no NVIDIA driver here (%s).",
                    TARGET, dlerror());
#define FIND(name, ...) TRY(find_function(library, #name, &driver.name));
    FIND(cuGetErrorString)
    FIND(cuDriverGetVersion)
    TRY(check_version());
    DRIVER_FUNCTIONS(FIND)
    for (int i = 0; i < TABLE_FUNCTION_COUNT; i++) TRY(find_function(library, TABLE_FUNCTIONS[i], table_functions + i));
    CUresult result = driver.cuInit(0);
    if (result == CUDA_ERROR_NO_DEVICE)
        return fail(NULL, HALFSTEP_WRONG_DEVICE, "The NVIDIA driver finds no GPU. Check CUDA_VISIBLE_DEVICES.");
    if (result) return checked(NULL, "cuInit", result), HALFSTEP_WRONG_DEVICE;
    is_open = 1;
    return 0;
}

int checked(Context *context, const char *function, CUresult result) {
    if (!result) return 0;
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return fail(context, HALFSTEP_NO_MEMORY, "The GPU is out of memory. Use a smaller batch, or free some.");
    const char *text = NULL;
    driver.cuGetErrorString(result, &text);
    return fail(context, HALFSTEP_DRIVER_ERROR, "The NVIDIA driver failed in %s: %s (error %u).", function,
                text ? text : "unknown error", result);
}

int make_calls(Context *context, int64_t *words, const int64_t *positions, int64_t count) {
    int64_t failure = FOREIGN_LOOP(words, positions, count), number = 0;
    if (!failure) return 0;
    while ((intptr_t)table_functions[number] != words[(failure >> 32) + CALL_FUNCTION]) number++;
    return checked(context, TABLE_FUNCTIONS[number], (CUresult)failure);
}
