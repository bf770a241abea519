// The primitives of vector.h for AVX-512, with or without VNNI. amx.h has those of the tile unit.
#pragma once

#include <immintrin.h>

enum { LANES = 16, REGISTERS = 32 };
typedef float vfloat __attribute__((vector_size(64)));
typedef int32_t vint __attribute__((vector_size(64)));

INLINE vfloat splat(float x) { return _mm512_set1_ps(x); }
INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vfloat maximum(vfloat a, vfloat b) { return _mm512_max_ps(a, b); }
INLINE float sum_of_lanes(vfloat x) { return _mm512_reduce_add_ps(x); }
INLINE float max_of_lanes(vfloat x) { return _mm512_reduce_max_ps(x); }

#define EVEN_INDICES ((vint){0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30})

INLINE vfloat even_lanes(vfloat a, vfloat b) { return _mm512_permutex2var_ps(a, (__m512i)EVEN_INDICES, b); }

INLINE vfloat odd_lanes(vfloat a, vfloat b) {
    return _mm512_permutex2var_ps(a, (__m512i)(EVEN_INDICES + 1), b);
}

INLINE vfloat zip_low(vfloat a, vfloat b) { return _mm512_unpacklo_ps(a, b); }
INLINE vfloat zip_high(vfloat a, vfloat b) { return _mm512_unpackhi_ps(a, b); }

INLINE vfloat load_quads(const float *from, size_t stride) {
    __m256 low = _mm256_loadu2_m128(from + stride, from);
    __m256 high = _mm256_loadu2_m128(from + 3 * stride, from + 2 * stride);
    return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
}

INLINE vfloat load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE vint load_int16(const void *from) { return (vint)_mm512_cvtepi16_epi32(_mm256_loadu_si256(from)); }

INLINE vfloat load_int8(const void *from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
}

INLINE void store_low_bytes(void *to, vint x) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)x)); }
INLINE uint16_t float_to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

#ifndef ISA_AVX512

enum { BYTE_ZERO = 0 };

INLINE vint dot_int16(vint sums, vint a, vint b) {
    return (vint)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

INLINE vint dot_bytes(vint sums, vint codes, vint activations) {
    return (vint)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)activations);
}

INLINE vint dot_nibbles(vint sums, vint codes, vint activations) {
    return dot_bytes(sums, codes, activations);
}

INLINE vint total_of_nibbles(vint sums) { return sums; }

#else

// These follow vector_avx2.h, which says why they cannot overflow.
enum { BYTE_ZERO = 128 };

INLINE vint in_order(vint sums) {
    __asm__("" : "+v"(sums));
    return sums;
}

INLINE vint dot_int16(vint sums, vint a, vint b) {
    return in_order(sums + (vint)_mm512_madd_epi16((__m512i)a, (__m512i)b));
}

INLINE vint dot_nibbles(vint sums, vint codes, vint activations) {
    __m512i pairs = _mm512_maddubs_epi16((__m512i)codes, (__m512i)activations);
    return in_order((vint)_mm512_add_epi16((__m512i)sums, pairs));
}

INLINE vint total_of_nibbles(vint sums) {
    return (vint)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
}

INLINE vint dot_bytes(vint sums, vint codes, vint activations) {
    __m512i centred = (__m512i)codes ^ _mm512_set1_epi8(INT8_MIN), plain = (__m512i)activations;
    __m512i flipped = _mm512_mask_sub_epi8(plain, _mm512_movepi8_mask(centred), (__m512i){0}, plain);
    return in_order(sums + total_of_nibbles((vint)_mm512_maddubs_epi16(_mm512_abs_epi8(centred), flipped)));
}

#endif
