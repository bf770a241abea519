// The primitives of vector.h for Arm NEON with the dot-product extension, and with or without i8mm.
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

INLINE vfloat zip_low(vfloat a, vfloat b) { return vzip1q_f32(a, b); }
INLINE vfloat zip_high(vfloat a, vfloat b) { return vzip2q_f32(a, b); }
INLINE vfloat load_quads(const float *from, size_t stride) { return (vfloat)vld1q_u8((const uint8_t *)from); }

INLINE vfloat load_float16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }
INLINE vint load_int16(const void *from) { return vmovl_s16((int16x4_t)vld1_u8(from)); }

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

INLINE vint dot_int16(vint sums, vint a, vint b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return sums + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

INLINE vint dot_nibbles(vint sums, vint codes, vint activations) {
    return vdotq_s32(sums, (int8x16_t)codes, (int8x16_t)activations);
}

INLINE vint total_of_nibbles(vint sums) { return sums; }

INLINE vint dot_bytes(vint sums, vint codes, vint activations) {
    return vdotq_s32(sums, (int8x16_t)codes ^ vdupq_n_s8(INT8_MIN), (int8x16_t)activations);
}

#ifdef ISA_NEON_I8MM

// Adds the products of two rows' eight int8 numbers with each lane's eight, which two vectors of words hold.
// The sums lie in two squares, of two rows by two lanes each, until `squares_to_rows`.
INLINE void dot_squares(vint *left, vint *right, const void *row, const void *next_row, vint words,
                        vint next_words) {
    int8x16_t rows = vcombine_s8(vld1_s8(row), vld1_s8(next_row));
    *left = vmmlaq_s32(*left, rows, (int8x16_t)vzip1q_s32(words, next_words));
    *right = vmmlaq_s32(*right, rows, (int8x16_t)vzip2q_s32(words, next_words));
}

// Leaves the first row's sums in `left`, and the second's in `right`.
INLINE void squares_to_rows(vint *left, vint *right) {
    int64x2_t a = (int64x2_t)*left, b = (int64x2_t)*right;
    *left = (vint)vzip1q_s64(a, b);
    *right = (vint)vzip2q_s64(a, b);
}

#endif
