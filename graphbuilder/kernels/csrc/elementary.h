// exp, sigmoid, tanh and GELU without branches or calls, so that the compiler vectorizes the loops that use
// them. Each is within a few units in the last place, and passes NaN on.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

// Adding this rounds a small float to an integer, which the sum then holds in its low bits.
#define ROUNDER 0x1.8p23f

// exp(x) for x <= 0, as 2^n * exp(r) with a polynomial for the second factor.
static inline float exp_of_negative(float x) {
    const float log2_e = 1.44269504f, ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
    const float smallest = -87, exponent_bias = 127;
    float biased = fmaf(x, log2_e, ROUNDER + exponent_bias), n = biased - (ROUNDER + exponent_bias);
    float r = fmaf(n, -ln2_low, fmaf(n, -ln2_high, x));
    float series = fmaf(r, 1.381461e-3f, 8.368710e-3f);
    series = fmaf(r, fmaf(r, fmaf(r, series, 4.166839e-2f), 1.666652e-1f), 4.999999e-1f);
    series = fmaf(r, fmaf(r, series, 1), 1);
    uint32_t bits;
    float power;
    memcpy(&bits, &biased, sizeof bits);
    bits <<= 23;
    memcpy(&power, &bits, sizeof power);
    return x < smallest ? 0 : series * power;
}

static inline float exponential(float x) {
    float small = exp_of_negative(-fabsf(x));
    return x > 0 ? 1 / small : small;
}

static inline float sigmoid(float x) {
    float small = exp_of_negative(-fabsf(x));
    return (x > 0 ? 1 : small) / (1 + small);
}

// Near zero the quotient would cancel, so the Taylor series takes over.
static inline float hyperbolic_tangent(float x) {
    float square = x * x, small = exp_of_negative(-2 * fabsf(x));
    float series = fmaf(square, fmaf(square, 62.0f / 2835, -17.0f / 315), 2.0f / 15);
    series = fmaf(x * square, fmaf(square, series, -1.0f / 3), x);
    return fabsf(x) < 0.25f ? series : copysignf((1 - small) / (1 + small), x);
}

// x times the normal distribution's share below x, by formula 7.1.26 of Abramowitz and Stegun, which is
// within 1e-7 of that share.
static inline float gelu(float x) {
    float t = 1 / fmaf(fabsf(x), 0.3275911f * 0.70710678f, 1);
    float series = fmaf(t, fmaf(t, fmaf(t, 1.061405429f, -1.453152027f), 1.421413741f), -0.284496736f);
    float tail = 0.5f * t * fmaf(t, series, 0.254829592f) * exp_of_negative(-0.5f * x * x);
    return x * (x > 0 ? 1 - tail : tail);
}

static inline float tanh_gelu(float x) {
    return x * sigmoid(x * fmaf(x * x, 2 * 0.79788456f * 0.044715f, 2 * 0.79788456f));
}
