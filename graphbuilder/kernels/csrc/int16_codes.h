// Rounds a vector to int16 codes and one scale, for the 16-bit cache and for attention's int16 products.
//
// The scale brings the vector's length, and not its largest element, to MOST_CODE. By the Cauchy-Schwarz
// inequality, the dot product of two such vectors then fits 32 bits, whatever their size.
#pragma once

#include "elementary.h"
#include "vector.h"

// The largest number that is 256 * high + low in two signed bytes, as a matrix unit takes it.
enum { MOST_CODE = 256 * INT8_MAX + INT8_MAX };
// The squares of a shorter vector would underflow.
#define LEAST_LENGTH 1e-17f

// Returns the scale, which is not finite if any element is not.
static inline float round_to_int16(const float *x, size_t size, int16_t *restrict codes) {
    float length = sqrtf(sum_of_squares(x, size)) + LEAST_LENGTH, inverse = MOST_CODE / length;
    for (size_t i = 0; i < size; i++) {
        float rounded = fmaf(x[i], inverse, ROUNDER);
        int32_t bits;
        memcpy(&bits, &rounded, sizeof bits);
        codes[i] = (int16_t)bits;
    }
    return length * (1.0f / MOST_CODE);
}
