// What the C that mods.py writes may call. Each function gives what the ONNX op gives, and none can trap.
#pragma once

#include "elementary.h"
#include "mod.h"

// Division rounds towards zero.
static inline int64_t quotient(int64_t a, int64_t b, int *fault) {
    *fault |= b == 0;
    return b == 0 ? 0 : b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b;
}

// The result has the divisor's sign.
static inline int64_t modulo(int64_t a, int64_t b, int *fault) {
    *fault |= b == 0;
    int64_t rest = b == 0 || b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// By masking bits. gcc turns `?:` into a branch where a comparison follows, and then does not vectorize.
static inline float choose(int32_t condition, float if_true, float if_false) {
    union {
        float value;
        int32_t bits;
    } a = {if_true}, b = {if_false};
    int32_t mask = -(condition != 0);
    a.bits = (a.bits & mask) | (b.bits & ~mask);
    return a.value;
}

// A negative index counts from the end. The kernel refuses an empty table.
static inline size_t table_index(int64_t index, size_t count, int *fault) {
    size_t place = (size_t)index + (index < 0 ? count : 0);
    *fault |= place >= count;
    return place < count ? place : 0;
}

static inline int64_t to_integer(float x) { return fabsf(x) < 0x1p63f ? (int64_t)x : INT64_MIN; }
