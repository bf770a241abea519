// The vector primitives that every kernel is written in. One header for each instruction set defines:
//
//   LANES, REGISTERS      the 32-bit lanes of a vector, and how many vectors the processor holds
//   vfloat, vint          vectors, on which C's operators work lane by lane
//   splat, multiply_add, maximum, sum_of_lanes, max_of_lanes
//   even_lanes(a, b)      a0 a2 .. b0 b2 ..; and odd_lanes likewise
//   load_float16, load_bfloat16, load_int8, which widen to floats; store_low_bytes; float_to_half
//   dot_nibbles(sums, codes, activations)
//                         adds to each lane the dot product of its four codes, 0 to 15, and its four int8
//                         activations. After at most eight of these, total_of_nibbles gives int32 sums.
//   dot_bytes             the same for codes 0 to 255, which it reads as code - BYTE_ZERO, into int32 sums
#pragma once

#include "common.h"

// A library has a copy of micro/ for each instruction set. This gives each copy's symbols names of their own.
#define FOR_ISA(name) JOIN(name, ISA)
#define JOIN(name, suffix) JOIN_EXPANDED(name, suffix)
#define JOIN_EXPANDED(name, suffix) name##_##suffix

#if defined(ISA_AVX512) || defined(ISA_AVX512_VNNI)
#include "vector_avx512.h"
#elif defined(ISA_AVX2) || defined(ISA_AVX_VNNI)
#include "vector_avx2.h"
#elif defined(ISA_NEON)
#include "vector_neon.h"
#else
#error "define ISA_AVX2, ISA_AVX_VNNI, ISA_AVX512, ISA_AVX512_VNNI or ISA_NEON"
#endif

INLINE vfloat load(const void *from) {
    vfloat x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE vint load_ints(const void *from) { return (vint)load(from); }
INLINE void store(void *to, vfloat x) { memcpy(to, &x, sizeof x); }
INLINE vfloat to_floats(vint x) { return __builtin_convertvector(x, vfloat); }
INLINE vfloat absolute(vfloat x) { return (vfloat)((vint)x & INT32_MAX); }

// The same four bytes in every lane.
INLINE vint splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (vint){0} + word;
}

// Lane i of the result is the sum of the lanes of vectors[i]. It overwrites `vectors`.
INLINE vfloat sums_of_lanes(vfloat vectors[LANES]) {
    UNROLL for (size_t count = LANES / 2; count > 0; count /= 2) {
        UNROLL for (size_t i = 0; i < count; i++) {
            vfloat a = vectors[2 * i], b = vectors[2 * i + 1];
            vectors[i] = even_lanes(a, b) + odd_lanes(a, b);
        }
    }
    return vectors[0];
}

INLINE void transpose(vfloat square[LANES]) {
    UNROLL for (size_t round = 1; round < LANES; round *= 2) {
        vfloat next[LANES];
        UNROLL for (size_t i = 0; i < LANES / 2; i++) {
            next[i] = even_lanes(square[2 * i], square[2 * i + 1]);
            next[LANES / 2 + i] = odd_lanes(square[2 * i], square[2 * i + 1]);
        }
        UNROLL for (size_t i = 0; i < LANES; i++) { square[i] = next[i]; }
    }
}
