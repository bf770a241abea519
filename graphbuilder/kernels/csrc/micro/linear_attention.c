// The gated delta rule and Mamba-2's recurrence, for one head.
#include "linear_attention.h"

#include <math.h>

#include "vector.h"

// A state's columns are independent, so a strip of so many vectors takes all tokens while it is in the cache.
enum { STRIP_VECTORS = 4 };

// One token of one strip. `place` counts [batch, tokens, heads], and `from` may be `to`.
INLINE void advance(const size_t vectors, const Recurrence *job, size_t place, size_t column,
                    const float *from, float *to) {
    size_t key_dim = job->key_dim, width = job->value_dim;
    size_t keys = place / (job->heads / job->key_heads) * key_dim, values = place * width + column;
    const float *q = job->q + keys, *k = job->k + keys;
    vfloat decay = splat(expf(job->log_decay[place])), update[STRIP_VECTORS] = {0}, y[STRIP_VECTORS] = {0};
    for (size_t i = 0; i < (job->beta ? key_dim : 0); i++) {
        UNROLL for (size_t j = 0; j < vectors; j++) {
            update[j] = multiply_add(splat(k[i]), load(from + i * width + j * LANES), update[j]);
        }
    }
    vfloat beta = splat(job->beta ? job->beta[place] : 1);
    UNROLL for (size_t j = 0; j < vectors; j++) {
        update[j] = beta * (load(job->v + values + j * LANES) - decay * update[j]);
    }
    for (size_t i = 0; i < key_dim; i++) {
        vfloat key = splat(k[i]), query = splat(q[i]);
        UNROLL for (size_t j = 0; j < vectors; j++) {
            vfloat state = multiply_add(key, update[j], decay * load(from + i * width + j * LANES));
            store(to + i * width + j * LANES, state);
            y[j] = multiply_add(query, state, y[j]);
        }
    }
    UNROLL for (size_t j = 0; j < vectors; j++) { store(job->y + values + j * LANES, y[j] * job->scale); }
}

void FOR_ISA(recur_head)(void *given, size_t task) {
    const Recurrence *job = given;
    size_t row = task / job->heads, head = task % job->heads, size = job->key_dim * job->value_dim;
    // The strips read the state out of order, which the processor would not foresee.
    for (size_t at = 0; at < size; at += CACHE_LINE / sizeof(float)) {
        prefetch(job->past + task * size + at, 0, CACHE_LINE);
    }
    for (size_t column = 0; column < job->value_dim; column += (size_t)STRIP_VECTORS * LANES) {
        size_t vectors = min_size((job->value_dim - column) / LANES, STRIP_VECTORS);
        float *state = job->present + task * size + column;
        for (size_t token = 0; token < job->tokens; token++) {
            const float *from = token ? state : job->past + task * size + column;
            size_t place = (row * job->tokens + token) * job->heads + head;
            WITH_CONSTANT(vectors, STRIP_VECTORS, advance, job, place, column, from, state);
        }
    }
}
