// Finds the instructions that this processor has, and that its system lets a program use.
#include "common.h"

// As in isa.py.
enum { AVX2 = 1, AVX_VNNI = 2, AVX512 = 4, AVX512_VNNI = 8, ARM_DOT = 16, AMX = 32, ARM_I8MM = 64 };

#if defined(__x86_64__)
#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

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

// Linux kills a process that uses the tiles without asking. Elsewhere they are left alone.
static bool may_use_tiles(void) {
#ifdef __linux__
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}

// A virtual machine may show the flags of AMX, and have no palette of tiles.
static bool has_amx(Leaf extended) {
    enum { BF16_TILE_INT8_BITS = 1 << 22 | 1 << 24 | 1 << 25, TILE_STATE = 3 << 17, PALETTES = 0x1D };
    Leaf palette = cpuid(PALETTES, 1);
    unsigned row_bytes = palette.ebx & UINT16_MAX, tiles = palette.ebx >> 16, rows = palette.ecx & UINT16_MAX;
    return has_all(extended.edx, BF16_TILE_INT8_BITS) && has_all(saved_registers(), TILE_STATE) &&
           cpuid(PALETTES, 0).eax >= 1 && row_bytes >= 64 && tiles >= 8 && rows >= 16 && may_use_tiles();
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
    return features | (features & AVX512_VNNI && has_amx(extended) ? AMX : 0);
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

EXPORT unsigned processor_features(void) {
    enum { ASIMDDP_BIT = 1 << 20, SECOND_CAPABILITIES = 26, I8MM_BIT = 1 << 13 };
    if (!(getauxval(AT_HWCAP) & ASIMDDP_BIT)) {
        return 0;
    }
    return ARM_DOT | (getauxval(SECOND_CAPABILITIES) & I8MM_BIT ? ARM_I8MM : 0);
}

#elif defined(__aarch64__) && defined(__APPLE__)

// Every Apple core has the dot products.

EXPORT unsigned processor_features(void) { return ARM_DOT; }

#else

EXPORT unsigned processor_features(void) { return 0; }

#endif
