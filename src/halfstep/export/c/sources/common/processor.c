/* Whether the processor has all that the library's machine code uses. */
#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#else
#include <sys/auxv.h>
#endif

#include "context.h"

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

int check_processor(void) {
    const char *format = "This library is for %s, and %s %s. Export the engine with another --target.";
    for (const Feature *feature = FEATURES; feature->name; feature++)
        if (!has_feature(feature))
            return fail(NULL, HALFSTEP_WRONG_DEVICE, format, TARGET, "this processor lacks", feature->name);
    if (are_registers_enabled()) return 0;
    return fail(NULL, HALFSTEP_WRONG_DEVICE, format, TARGET, "the system has not enabled", "its registers");
}
