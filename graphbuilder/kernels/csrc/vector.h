// The vector primitives that every kernel is written in. One header for each instruction set defines:
//
//   LANES, REGISTERS      the 32-bit lanes of a vector, and how many vectors the processor holds
//   vfloat, vint          vectors, on which C's operators work lane by lane
//   splat, multiply_add, maximum, sum_of_lanes, max_of_lanes
//   even_lanes(a, b)      a0 a2 .. b0 b2 ..; and odd_lanes likewise
//   zip_low(a, b)         a0 b0 a1 b1, within each quad of lanes; and zip_high, a2 b2 a3 b3
//   load_quads(from, stride)
//                         four floats for each quad of lanes, from places `stride` apart
//   load_float16 and load_int8, which widen to floats; load_int16, which widens to int32
//   store_low_bytes, float_to_half
//   dot_int16(sums, a, b) adds to each lane the dot product of its two int16 numbers in a and in b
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

enum { QUAD = 4 };

#if defined(ISA_AVX512) || defined(ISA_AVX512_VNNI) || defined(ISA_AMX)
#include "vector_avx512.h"
#elif defined(ISA_AVX2) || defined(ISA_AVX_VNNI)
#include "vector_avx2.h"
#elif defined(ISA_NEON) || defined(ISA_NEON_I8MM)
#include "vector_neon.h"
#else
#error "define the macros of an instruction set in isa.py"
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

INLINE vfloat load_bfloat16(const void *from) { return (vfloat)(load_int16(from) << 16); }

// Words whose halves are the low halves of `low` and of `high`.
INLINE vfloat pair_up(vint low, vint high) { return (vfloat)((low & UINT16_MAX) | high << 16); }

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

// The same for the largest of each vector's lanes.
INLINE vfloat maxima_of_lanes(vfloat vectors[LANES]) {
    UNROLL for (size_t count = LANES / 2; count > 0; count /= 2) {
        UNROLL for (size_t i = 0; i < count; i++) {
            vfloat a = vectors[2 * i], b = vectors[2 * i + 1];
            vectors[i] = maximum(even_lanes(a, b), odd_lanes(a, b));
        }
    }
    return vectors[0];
}

// The first four columns of LANES rows, which are `stride` floats apart.
INLINE void load_columns(const float *rows, size_t stride, vfloat columns[QUAD]) {
    vfloat quads[QUAD];
    UNROLL for (size_t i = 0; i < QUAD; i++) { quads[i] = load_quads(rows + i * stride, QUAD * stride); }
    vfloat even_low = zip_low(quads[0], quads[2]), even_high = zip_high(quads[0], quads[2]);
    vfloat odd_low = zip_low(quads[1], quads[3]), odd_high = zip_high(quads[1], quads[3]);
    columns[0] = zip_low(even_low, odd_low);
    columns[1] = zip_high(even_low, odd_low);
    columns[2] = zip_low(even_high, odd_high);
    columns[3] = zip_high(even_high, odd_high);
}

INLINE float sum_of(const float *x, size_t size) {
    vfloat sums = splat(0);
    size_t whole = size / LANES * LANES;
    for (size_t i = 0; i < whole; i += LANES) {
        sums += load(x + i);
    }
    float total = sum_of_lanes(sums);
    for (size_t i = whole; i < size; i++) {
        total += x[i];
    }
    return total;
}

INLINE float sum_of_squares(const float *x, size_t size) {
    vfloat squares = splat(0);
    size_t whole = size / LANES * LANES;
    for (size_t i = 0; i < whole; i += LANES) {
        squares = multiply_add(load(x + i), load(x + i), squares);
    }
    float total = sum_of_lanes(squares);
    for (size_t i = whole; i < size; i++) {
        total += x[i] * x[i];
    }
    return total;
}
