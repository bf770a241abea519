// Finds the instructions that this processor has, and that its system lets a program use.
#include "common.h"

// As in isa.py.
enum { AVX2 = 1, AVX_VNNI = 2, AVX512 = 4, AVX512_VNNI = 8, ARM_DOT = 16 };

#if defined(__x86_64__)
#include <cpuid.h>

typedef struct {
    unsigned eax, ebx, ecx, edx;
} Leaf;

static Leaf cpuid(unsigned number, unsigned part) {
    Leaf leaf = {0};
    __get_cpuid_count(number, part, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
    return leaf;
}

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The registers that the system saves when it switches threads.
static unsigned saved_registers(void) {
    unsigned low, high;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

EXPORT unsigned processor_features(void) {
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xE6, AVX_VNNI_BIT = 1 << 4 };
    Leaf extended = cpuid(7, 0);
    if (!has_all(cpuid(1, 0).ecx, bit_OSXSAVE | bit_FMA | bit_F16C) ||
        !has_all(saved_registers(), YMM_STATE) || !has_all(extended.ebx, bit_AVX2)) {
        return 0;
    }
    unsigned features = AVX2 | (extended.eax >= 1 && cpuid(7, 1).eax & AVX_VNNI_BIT ? AVX_VNNI : 0);
    if (has_all(saved_registers(), ZMM_STATE) &&
        has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) {
        features |= AVX512 | (extended.ecx & bit_AVX512VNNI ? AVX512_VNNI : 0);
    }
    return features;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

EXPORT unsigned processor_features(void) {
    enum { ASIMDDP_BIT = 1 << 20 };
    return getauxval(AT_HWCAP) & ASIMDDP_BIT ? ARM_DOT : 0;
}

#elif defined(__aarch64__) && defined(__APPLE__)

EXPORT unsigned processor_features(void) { return ARM_DOT; }

#else

EXPORT unsigned processor_features(void) { return 0; }

#endif
