// A recurrence over tokens, as the LinearAttention op hands it to the kernel.
#pragma once

#include <stddef.h>

// The value size divides by WIDEST_VECTOR. Without `beta` it is Mamba-2's rule, and else the gated delta
// rule.
typedef struct {
    const float *q, *k, *v, *past, *log_decay, *beta;
    float *y, *present, scale;
    size_t tokens, heads, key_heads, key_dim, value_dim;
} Recurrence;

// Takes one head of one sequence through all tokens. `index` counts [batch, heads].
typedef void RecurHead(void *recurrence, size_t index);
