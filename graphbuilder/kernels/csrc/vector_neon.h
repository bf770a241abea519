// The primitives of vector.h for Arm NEON with the dot-product extension.
#pragma once

#include <arm_neon.h>

enum { LANES = 4, REGISTERS = 32, BYTE_ZERO = 128 };
typedef float32x4_t vfloat;
typedef int32x4_t vint;

INLINE vfloat splat(float x) { return vdupq_n_f32(x); }
INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return vfmaq_f32(c, a, b); }
INLINE vfloat maximum(vfloat a, vfloat b) { return vmaxq_f32(a, b); }
INLINE float sum_of_lanes(vfloat x) { return vaddvq_f32(x); }
INLINE float max_of_lanes(vfloat x) { return vmaxvq_f32(x); }
INLINE vfloat even_lanes(vfloat a, vfloat b) { return vuzp1q_f32(a, b); }
INLINE vfloat odd_lanes(vfloat a, vfloat b) { return vuzp2q_f32(a, b); }

INLINE vfloat load_float16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }
INLINE vfloat load_bfloat16(const void *from) { return (vfloat)vshll_n_u16((uint16x4_t)vld1_u8(from), 16); }

INLINE vfloat load_int8(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(word)))));
}

INLINE void store_low_bytes(void *to, vint x) {
    int16x4_t halves = vmovn_s32(x);
    int8x8_t bytes = vmovn_s16(vcombine_s16(halves, halves));
    memcpy(to, &bytes, LANES);
}

INLINE uint16_t float_to_half(float x) { return vreinterpret_u16_f16(vcvt_f16_f32(splat(x)))[0]; }

INLINE vint dot_nibbles(vint sums, vint codes, vint activations) {
    return vdotq_s32(sums, (int8x16_t)codes, (int8x16_t)activations);
}

INLINE vint total_of_nibbles(vint sums) { return sums; }

INLINE vint dot_bytes(vint sums, vint codes, vint activations) {
    return vdotq_s32(sums, (int8x16_t)codes ^ vdupq_n_s8(INT8_MIN), (int8x16_t)activations);
}
