// One attention problem, as both attention ops hand it to the kernel.
//
// The query heads that share a KV head become rows of one matrix, so K and V are read once for all of them:
//
//   row   0       1       .. group-1   group   ..
//         token 0 token 0    token 0   token 1
//         head 0  head 1     last head head 0
//
// A block of rows meets the keys a tile at a time, with an online softmax, so the scores never exist whole. A
// prompt has many blocks to share among threads. A decode step has few, so each block's keys are split too.
#pragma once

#include "mod.h"
#include "op.h"

enum { KEY_TILE = 64, BLOCK_ROWS = 144 };

// Vectors of `size` elements, by sequence, head and token. The strides count elements.
typedef struct {
    ElementType type;
    void *data;
    size_t size, batch_stride, head_stride, token_stride;
    // For int8 codes: a scale for each channel of each head.
    const float *scales;
} Heads;

// One sequence of the batch: how many of its queries and keys are real, and where the first query stands.
typedef struct {
    size_t queries, keys, first_position;
} Sequence;

// Tables [positions, pairs]. Pair i is the channels (2i, 2i + 1) if interleaved, and else (i, i + pairs).
typedef struct {
    const float *cos, *sin;
    size_t pairs;
    bool is_interleaved;
} Rotary;

// A mod's operand. The strides count bytes, and are 0 where it broadcasts.
typedef struct {
    Operand whole;
    size_t batch_stride, head_stride, query_stride;
} OperandView;

typedef struct {
    Call *call;
    // `queries` counts the padding too, whose outputs are zero.
    size_t batch, heads, kv_heads, queries;
    const Sequence *sequences;
    Heads q, k, v, output;
    // It turns the queries. The keys are turned already.
    Rotary rotary;
    float scale, softcap;
    bool is_causal;
    // How many keys a causal query sees, itself included, or 0 for all.
    size_t window;
    // One more score for each head, which has no value.
    const float *sinks;
    // Each output is followed by the log-sum-exp of its scores, or by HIDDEN if it saw no key.
    bool gives_log_sum_exp;
    const Mod *mod;
    OperandView operands[MAX_OPERANDS];
} Attention;

// Up to BLOCK_ROWS rows of one KV head.
typedef struct {
    size_t sequence, kv_head, first_row, rows;
    // Under a mod: for each tile of keys, whether any of these rows sees any of it.
    const bool *shows_tile;
} RowBlock;

// A block's softmax over some of its keys: each row's largest score, and its sums of exp(score - largest).
typedef struct {
    float peaks[BLOCK_ROWS], totals[BLOCK_ROWS];
    size_t width;
    // [rows, width], where the width is at least the values' size.
    alignas(CACHE_LINE) float values[];
} Partial;

typedef struct {
    size_t first, end;
} Span;

INLINE void *vector_at(const Heads *heads, size_t sequence, size_t head, size_t token) {
    size_t at = sequence * heads->batch_stride + head * heads->head_stride + token * heads->token_stride;
    return (char *)heads->data + at * element_bytes(heads->type);
}

INLINE size_t group_size(const Attention *attention) { return attention->heads / attention->kv_heads; }

// The keys that a query sees, before any mod.
INLINE Span keys_in_reach(const Attention *attention, size_t sequence, size_t query) {
    const Sequence *own = &attention->sequences[sequence];
    size_t end = attention->is_causal ? own->first_position + query + 1 : own->keys;
    size_t first = attention->window && end > attention->window ? end - attention->window : 0;
    return (Span){min_size(first, own->keys), min_size(end, own->keys)};
}

INLINE void operands_at(const Attention *attention, size_t sequence, size_t head, size_t query,
                        Operand *operands) {
    for (size_t i = 0; i < attention->mod->operand_count; i++) {
        const OperandView *view = &attention->operands[i];
        size_t at = sequence * view->batch_stride + head * view->head_stride + query * view->query_stride;
        operands[i] = (Operand){(const char *)view->whole.data + at, view->whole.count};
    }
}

// Sees a tensor [batch, heads, tokens, size], or [batch, tokens, heads * size], as Heads.
INLINE Heads heads_of(const Tensor *tensor, size_t heads) {
    const size_t *dims = tensor->dims;
    if (tensor->rank == 4) {
        return (Heads){tensor->type,      tensor->data, dims[3], heads * dims[2] * dims[3],
                       dims[2] * dims[3], dims[3],      NULL};
    }
    return (Heads){tensor->type, tensor->data, dims[2] / heads, dims[1] * dims[2], dims[2] / heads,
                   dims[2],      NULL};
}

// Whether `heads_of` can see the tensor as so many heads, of at least one channel each.
INLINE bool has_heads(const Tensor *tensor, size_t batch, size_t heads) {
    const size_t *dims = tensor->dims;
    return heads > 0 && dims[0] == batch &&
           (tensor->rank == 4 ? dims[1] == heads && dims[3] > 0
                              : tensor->rank == 3 && dims[2] > 0 && dims[2] % heads == 0);
}

INLINE size_t tokens_of(const Tensor *tensor) { return tensor->dims[tensor->rank - 2]; }

// Copies a vector of `size` floats, and turns it to a position that the tables hold.
void rotate_vector(const Rotary *rotary, size_t position, const float *from, size_t size, float *restrict to);

// A block's softmax over these keys, to be freed with `release`. It is NULL if the call has failed.
typedef Partial *AttendBlock(const Attention *attention, const RowBlock *block, Span keys);

// Fills attention->output. The op has checked every length.
void attend(const Attention *attention);
