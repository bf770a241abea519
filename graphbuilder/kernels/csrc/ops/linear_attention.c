// The LinearAttention op: the gated delta rule, or without beta, Mamba-2's recurrence.
#include "micro_kernels.h"

static void read_attributes(const OrtKernelInfo *node, void *scale) {
    *(float *)scale = float_attribute(node, "scale");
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
    parallel_for(call, rows * heads, micro_kernels->recur_head, &job);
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
