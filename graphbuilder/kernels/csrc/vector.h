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

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

// A function with `const` sizes among its parameters is a template: inlined, its loops unroll into registers.
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

// Calls function(n, ...) with n as a constant, which makes a copy of the template for each n up to `most`.
#define WITH_CONSTANT(n, most, function, ...) \
    do { \
        CALL_IF(1, n, most, function, __VA_ARGS__); \
        CALL_IF(2, n, most, function, __VA_ARGS__); \
        CALL_IF(3, n, most, function, __VA_ARGS__); \
        CALL_IF(4, n, most, function, __VA_ARGS__); \
        CALL_IF(5, n, most, function, __VA_ARGS__); \
        CALL_IF(6, n, most, function, __VA_ARGS__); \
    } while (0)
#define CALL_IF(constant, n, most, function, ...) \
    ((constant) <= (most) && (n) == (constant) ? function(constant, __VA_ARGS__) : (void)0)

#if defined(ISA_AVX512) || defined(ISA_AVX512_VNNI)
#include "vector_avx512.h"
#elif defined(ISA_AVX2) || defined(ISA_AVX_VNNI)
#include "vector_avx2.h"
#elif defined(ISA_NEON)
#include "vector_neon.h"
#else
#error "define ISA_AVX2, ISA_AVX_VNNI, ISA_AVX512, ISA_AVX512_VNNI or ISA_NEON"
#endif

enum { CACHE_LINE = 64 };

INLINE size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t max_size(size_t a, size_t b) { return a > b ? a : b; }
INLINE size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }
INLINE size_t round_up(size_t a, size_t b) { return divide_up(a, b) * b; }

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

// Asks the L2 cache for `bytes` bytes, `distance` past `from`. They need not exist.
INLINE void prefetch(const void *from, size_t distance, const size_t bytes) {
    UNROLL for (size_t at = 0; at < bytes; at += CACHE_LINE) {
        __builtin_prefetch((const void *)((uintptr_t)from + distance + at), 0, 2); // NOLINT(*-int-to-ptr)
    }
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
