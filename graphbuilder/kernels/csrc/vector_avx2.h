// The primitives of vector.h for AVX2, with or without AVX-VNNI.
#pragma once

#include <immintrin.h>

enum { LANES = 8, REGISTERS = 16 };
typedef float vfloat __attribute__((vector_size(32)));
typedef int32_t vint __attribute__((vector_size(32)));

INLINE vfloat splat(float x) { return _mm256_set1_ps(x); }
INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vfloat maximum(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }

INLINE float sum_of_lanes(vfloat x) {
    x += _mm256_permute2f128_ps(x, x, 1);
    x += _mm256_permute_ps(x, _MM_SHUFFLE(1, 0, 3, 2));
    return x[0] + x[1];
}

INLINE float max_of_lanes(vfloat x) {
    x = maximum(x, _mm256_permute2f128_ps(x, x, 1));
    x = maximum(x, _mm256_permute_ps(x, _MM_SHUFFLE(1, 0, 3, 2)));
    return maximum(x, _mm256_permute_ps(x, _MM_SHUFFLE(2, 3, 0, 1)))[0];
}

// A shuffle works within each half of a vector, which leaves its quarters in the order a b a b.
INLINE vfloat quarters_in_order(vfloat x) {
    return (vfloat)_mm256_permute4x64_pd((__m256d)x, _MM_SHUFFLE(3, 1, 2, 0));
}

INLINE vfloat even_lanes(vfloat a, vfloat b) {
    return quarters_in_order(_mm256_shuffle_ps(a, b, _MM_SHUFFLE(2, 0, 2, 0)));
}

INLINE vfloat odd_lanes(vfloat a, vfloat b) {
    return quarters_in_order(_mm256_shuffle_ps(a, b, _MM_SHUFFLE(3, 1, 3, 1)));
}

INLINE vfloat zip_low(vfloat a, vfloat b) { return _mm256_unpacklo_ps(a, b); }
INLINE vfloat zip_high(vfloat a, vfloat b) { return _mm256_unpackhi_ps(a, b); }
INLINE vfloat load_quads(const float *from, size_t stride) { return _mm256_loadu2_m128(from + stride, from); }

INLINE vfloat load_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE vint load_int16(const void *from) { return (vint)_mm256_cvtepi16_epi32(_mm_loadu_si128(from)); }

INLINE vfloat load_int8(const void *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)));
}

INLINE void store_low_bytes(void *to, vint x) {
    vint gathered = (vint)_mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0C080400));
    memcpy(to, (int32_t[]){gathered[0], gathered[4]}, LANES);
}

INLINE uint16_t float_to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

#ifdef ISA_AVX_VNNI

enum { BYTE_ZERO = 0 };

INLINE vint dot_int16(vint sums, vint a, vint b) {
    return (vint)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
}

INLINE vint dot_bytes(vint sums, vint codes, vint activations) {
    return (vint)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)activations);
}

INLINE vint dot_nibbles(vint sums, vint codes, vint activations) {
    return dot_bytes(sums, codes, activations);
}

INLINE vint total_of_nibbles(vint sums) { return sums; }

#else

enum { BYTE_ZERO = 128 };

// Adds in place. Left to itself, gcc copies the sums, or reorders them into a tree and runs out of registers.
#define ADD_TO(sums, instruction, addends) \
    __asm__ volatile(instruction " %1, %0, %0" : "+x"(sums) : "x"(addends))

INLINE vint dot_int16(vint sums, vint a, vint b) {
    ADD_TO(sums, "vpaddd", _mm256_madd_epi16((__m256i)a, (__m256i)b));
    return sums;
}

// A lane holds two int16 sums. Sixteen products of at most 15 * 127 cannot overflow one.
INLINE vint dot_nibbles(vint sums, vint codes, vint activations) {
    ADD_TO(sums, "vpaddw", _mm256_maddubs_epi16((__m256i)codes, (__m256i)activations));
    return sums;
}

INLINE vint total_of_nibbles(vint sums) {
    return (vint)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

// Two products of 255 * 127 would saturate an int16, so the activations take the centred codes' signs.
INLINE vint dot_bytes(vint sums, vint codes, vint activations) {
    __m256i centred = (__m256i)codes ^ _mm256_set1_epi8(INT8_MIN);
    __m256i pairs =
        _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8((__m256i)activations, centred));
    ADD_TO(sums, "vpaddd", total_of_nibbles((vint)pairs));
    return sums;
}

#endif
