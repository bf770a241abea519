// Stands in for the compiler's header, so that the VNNI kernels run on any processor that has AVX2.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// AVX-VNNI's instruction computes what AVX-512's does at 256 bits.
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
