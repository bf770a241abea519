// Stands in for the compiler's header, so that every x86 kernel runs on any processor that has AVX2.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// AVX-VNNI's instruction computes what AVX-512's does at 256 bits.
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

#define _mm256_dpwssd_avx_epi32(sums, a, b) _mm256_add_epi32(sums, _mm256_madd_epi16(a, b))

// The kernels' only assembly is a hint to the optimizer, which names a 512-bit register.
#define __asm__(...)

// SIMDe lacks these.
typedef int8_t bytes16 __attribute__((vector_size(16)));
typedef int32_t ints16 __attribute__((vector_size(64)));
#define _mm512_cvtepi8_epi32(x) ((__m512i) __builtin_convertvector((bytes16)(x), ints16))
typedef int16_t halves16 __attribute__((vector_size(32)));
#undef _mm512_cvtepi16_epi32
#define _mm512_cvtepi16_epi32(x) ((__m512i) __builtin_convertvector((halves16)(x), ints16))
#define _mm512_cvtepi32_epi8(x) ((__m128i) __builtin_convertvector((ints16)(x), bytes16))
#define _mm512_reduce_add_ps(x) \
    ({ \
        float sum = 0; \
        for (int lane = 0; lane < 16; lane++) { \
            sum += (x)[lane]; \
        } \
        sum; \
    })

#include "tiles.h"
