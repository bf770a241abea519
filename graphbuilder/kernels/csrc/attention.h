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

#include "heads.h"
#include "mod.h"

enum {
    KEY_TILE = 64,
    // A block meets a tile in bands of so many rows, whose scores stay in the L1 cache.
    BAND_ROWS = 48,
};

// One sequence of the batch: how many of its queries and keys are real, and where the first query stands.
typedef struct {
    size_t queries, keys, first_position;
} Sequence;

// A mod's operand. The strides count bytes, and are 0 where it broadcasts.
typedef struct {
    Operand whole;
    size_t batch_stride, head_stride, query_stride;
} OperandView;

// [batch, groups, queries, count]: the slots of the only keys that each query may see. The groups are the KV
// heads, or one for all. Slots come in any order, and may repeat or lie outside the keys.
typedef struct {
    const int64_t *slots;
    size_t groups, count;
} Chosen;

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
    // The two products may round their operands to 16 bits.
    bool is_narrow;
    // How many keys a causal query sees, itself included, or 0 for all.
    size_t window;
    // One more score for each head, which has no value.
    const float *sinks;
    // Each output is followed by the log-sum-exp of its scores, or by HIDDEN if it saw no key.
    bool gives_log_sum_exp;
    // Without any, its count is 0.
    Chosen chosen;
    const Mod *mod;
    OperandView operands[MAX_OPERANDS];
} Attention;

// The arithmetic of attention's two products, which micro/attention_tiles.h describes.
typedef struct {
    const struct KeyKernel *keys;
    const struct ValueKernel *values;
    // The fewest rows of a KV head for which it is the best.
    size_t least_rows;
} AttentionKernel;

// Some rows of one KV head.
typedef struct {
    size_t sequence, kv_head, first_row, rows;
    const AttentionKernel *kernel;
    // Under a mod: for each tile of keys, whether any of these rows sees any of it.
    const bool *shows_tile;
} RowBlock;

// A block's softmax over some of its keys: each row's largest score, and its sums of exp(score - largest).
typedef struct {
    // [rows, width], where the width is at least the values' size. The other two lie in its allocation.
    float *values;
    float *peaks, *totals;
    size_t width;
} Partial;

INLINE size_t group_size(const Attention *attention) { return attention->heads / attention->kv_heads; }

// The rows that each KV head of a sequence has.
INLINE size_t rows_per_head(const Attention *attention, size_t sequence) {
    return attention->sequences[sequence].queries * group_size(attention);
}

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

// A block's softmax over these keys. Its `values` are to be freed with `release`, even if the call fails.
typedef Partial AttendBlock(const Attention *attention, const RowBlock *block, Span keys);

// The same for the rows of one query, over those of the keys that it has chosen.
AttendBlock attend_to_chosen;

// Adds each row's scores, times its weight in `weights` [batch, heads, queries] or else 1, to its query's
// `sums`. Those are `stride` apart, start at the block's first query, and have room for whole tiles.
typedef void ScoreBlock(const Attention *attention, const RowBlock *block, Span keys, const float *weights,
                        float *sums, size_t stride);

// The best kernel for so many rows of a KV head.
const AttentionKernel *choose_kernel(const Attention *attention, size_t rows);

// Checks the operands of any mod, which are the inputs from `first` on. Lowers `keys` to what they cover.
void view_operands(Attention *attention, size_t first, size_t *keys);

// Fills attention->output. The op has checked every length.
void attend(const Attention *attention);
