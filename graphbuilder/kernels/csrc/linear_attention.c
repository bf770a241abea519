// The LinearAttention op: the gated delta rule, or without beta, Mamba-2's recurrence.
#include <math.h>

#include "op.h"
#include "vector.h"

// A state's columns are independent, so a strip of so many vectors takes all tokens while it is in the cache.
enum { STRIP_VECTORS = 4, WIDEST_VECTOR = 16 };

typedef struct {
    const float *q, *k, *v, *past, *log_decay, *beta;
    float *y, *present, scale;
    size_t tokens, heads, key_heads, key_dim, value_dim;
} Recurrence;

static void read_attributes(const OrtKernelInfo *node, void *scale) {
    *(float *)scale = float_attribute(node, "scale");
}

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

static void run_head(void *given, size_t task) {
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

static void run(Call *call) {
    Tensor q = input(call, 0), k = input(call, 1), v = input(call, 2), past = input(call, 3);
    Tensor log_decay = input(call, 4), beta = input(call, 5);
    size_t rows = past.dims[0], heads = past.dims[1], key_dim = past.dims[2], value_dim = past.dims[3];
    size_t tokens = q.dims[1], key_heads = key_dim ? q.dims[2] / key_dim : 0;
    bool fits = past.rank == 4 && past.count > 0 && tokens > 0 && key_heads > 0 && heads % key_heads == 0 &&
                value_dim % WIDEST_VECTOR == 0 &&
                has_dims(&q, 3, (size_t[]){rows, tokens, key_heads * key_dim}) && has_dims(&k, 3, q.dims) &&
                has_dims(&v, 3, (size_t[]){rows, tokens, heads * value_dim}) &&
                has_dims(&log_decay, 3, (size_t[]){rows, tokens, heads}) &&
                (!is_given(&beta) || has_dims(&beta, 3, log_decay.dims));
    if (!require(call, fits, "q, k, v and the gates do not fit the state")) {
        return;
    }
    Recurrence job = {.q = q.data,
                      .k = k.data,
                      .v = v.data,
                      .past = past.data,
                      .log_decay = log_decay.data,
                      .beta = beta.data,
                      .y = output(call, 0, &v),
                      .present = output(call, 1, &past),
                      .scale = *(const float *)call->attributes,
                      .tokens = tokens,
                      .heads = heads,
                      .key_heads = key_heads,
                      .key_dim = key_dim,
                      .value_dim = value_dim};
    parallel_for(call, rows * heads, run_head, &job);
}

// LinearAttention(q, k, v, past, log_decay, beta) gives the results and the new state, as
// ops.linear_attention. The state is [batch, heads, key_dim, value_dim], and the others [batch, tokens, all
// heads' numbers].
const Op linear_attention_op = {
    .name = "LinearAttention",
    .input_count = 6,
    .inputs = {FLOAT32, FLOAT32, FLOAT32, FLOAT32, FLOAT32, FLOAT32},
    .output_count = 2,
    .outputs = {FLOAT32, FLOAT32},
    .attribute_bytes = sizeof(float),
    .read_attributes = read_attributes,
    .run = run,
};
