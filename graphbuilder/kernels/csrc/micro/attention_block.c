// Flash attention for one block of rows: scores, mask, online softmax and values, a tile of keys at a time.
#include <float.h>

#include "attention_tiles.h"
#include "elementary.h"

typedef struct {
    const Attention *attention;
    const RowBlock *block;
    Partial *partial;
    size_t key_width, value_width;
    // [rows, key_width], scaled, and [rows, KEY_TILE].
    float *queries, *scores;
    // Each holds one tile of keys or values.
    float *converted, *transposed;
    // Each row's query, head, and keys in reach.
    size_t query[BLOCK_ROWS], head[BLOCK_ROWS];
    Span reach[BLOCK_ROWS];
    // Each row's sum of weights, spread over the lanes.
    vfloat *totals;
} Workspace;

// The queries take the softmax's scale and an int8 cache's, which spares every key those multiplications.
static void load_queries(Workspace *work) {
    const Attention *attention = work->attention;
    const RowBlock *block = work->block;
    size_t group = group_size(attention), size = attention->q.size;
    size_t first_position = attention->sequences[block->sequence].first_position;
    const float *key_scales = attention->k.scales ? attention->k.scales + block->kv_head * size : NULL;
    for (size_t row = 0; row < block->rows; row++) {
        size_t query = work->query[row] = (block->first_row + row) / group;
        size_t head = work->head[row] = block->kv_head * group + (block->first_row + row) % group;
        work->reach[row] = keys_in_reach(attention, block->sequence, query);
        float *restrict to = work->queries + row * work->key_width, scale = attention->scale;
        rotate_vector(&attention->rotary, first_position + query,
                      vector_at(&attention->q, block->sequence, head, query), size, to);
        for (size_t i = 0; i < size; i++) {
            to[i] *= key_scales ? scale * key_scales[i] : scale;
        }
        memset(to + size, 0, (work->key_width - size) * sizeof(float));
    }
}

// Caps a row's scores, applies the mod, and hides the keys that are out of its reach.
INLINE void finish_scores(const Workspace *work, size_t row, Span tile, float *scores) {
    const Attention *attention = work->attention;
    float cap = attention->softcap;
    for (size_t i = 0; cap > 0 && i < KEY_TILE; i++) {
        scores[i] = cap * hyperbolic_tangent(scores[i] * (1 / cap));
    }
    if (attention->mod) {
        Operand operands[MAX_OPERANDS];
        operands_at(attention, work->block->sequence, work->head[row], work->query[row], operands);
        require(attention->call, attention->mod->apply(operands, tile.first, tile.end, scores),
                "a score_mod or mask_mod divided by zero, or looked outside a table");
    }
    int first = (int)(max_size(work->reach[row].first, tile.first) - tile.first);
    int end = (int)(min_size(work->reach[row].end, tile.end) - tile.first);
    if (first > 0 || end < KEY_TILE) {
        for (int i = 0; i < KEY_TILE; i++) {
            scores[i] = i >= first && i < end ? scores[i] : -INFINITY;
        }
    }
}

// Takes the tile's largest score into the row's peak, and rescales the row's sums if that rises.
INLINE void raise_peak(const Workspace *work, size_t row, const float *scores) {
    Partial *partial = work->partial;
    vfloat peaks = splat(partial->peaks[row]);
    UNROLL for (size_t i = 0; i < KEY_TILE; i += LANES) { peaks = maximum(load(scores + i), peaks); }
    float peak = max_of_lanes(peaks);
    if (peak > partial->peaks[row]) {
        float factor = exp_of_negative(partial->peaks[row] - peak);
        float *values = partial->values + row * work->value_width;
        for (size_t i = 0; i < work->value_width; i += LANES) {
            store(values + i, load(values + i) * factor);
        }
        work->totals[row] *= factor;
        partial->peaks[row] = peak;
    }
}

INLINE void exponentiate(const Workspace *work, size_t row, float *restrict scores) {
    float peak = work->partial->peaks[row];
    for (size_t i = 0; i < KEY_TILE; i++) {
        scores[i] = exp_of_negative(scores[i] - peak);
    }
    UNROLL for (size_t i = 0; i < KEY_TILE; i += LANES) { work->totals[row] += load(scores + i); }
}

// The tile that starts at `first`, if it is one stretch of memory.
static Upcoming tile_at(const Heads *heads, const RowBlock *block, size_t first, size_t end_of_keys) {
    size_t tokens = heads->token_stride == heads->size ? min_size(end_of_keys - first, KEY_TILE) : 0;
    return (Upcoming){tokens ? vector_at(heads, block->sequence, block->kv_head, first) : NULL,
                      tokens * heads->size * element_bytes(heads->type)};
}

static void attend_tile(const Workspace *work, Span tile, size_t end_of_keys) {
    const Attention *attention = work->attention;
    const RowBlock *block = work->block;
    // Reach only ever moves forward from row to row, so the rows that see this tile are consecutive.
    size_t first = 0, end = block->rows;
    while (first < end && work->reach[first].end <= tile.first) {
        first++;
    }
    while (first < end && work->reach[end - 1].first >= tile.end) {
        end--;
    }
    Rows queries = {work->queries + first * work->key_width, work->key_width};
    Rows keys = load_tile(&attention->k, block->sequence, block->kv_head, tile, work->converted);
    float *scores = work->scores + first * KEY_TILE;
    score_tile(queries, end - first, keys, work->key_width, scores, work->transposed,
               tile_at(&attention->v, block, tile.first, end_of_keys));
    for (size_t row = first; row < end; row++) {
        finish_scores(work, row, tile, work->scores + row * KEY_TILE);
        raise_peak(work, row, work->scores + row * KEY_TILE);
    }
    for (size_t row = first; row < end; row++) {
        exponentiate(work, row, work->scores + row * KEY_TILE);
    }
    Rows values = load_tile(&attention->v, block->sequence, block->kv_head, tile, work->converted);
    weigh_tile(scores, end - first, tile.end - tile.first, values, work->value_width,
               work->partial->values + first * work->value_width,
               tile_at(&attention->k, block, tile.end, end_of_keys));
}

Partial *FOR_ISA(attend_block)(const Attention *attention, const RowBlock *block, Span keys) {
    Workspace work;
    vfloat totals[BLOCK_ROWS];
    work.totals = totals;
    size_t rows = block->rows;
    work.attention = attention;
    work.block = block;
    work.key_width = round_up(attention->k.size, LANES);
    work.value_width = round_up(attention->v.size, LANES);
    size_t tile_floats = KEY_TILE * max_size(work.key_width, work.value_width);
    work.queries =
        allocate(attention->call, rows * (work.key_width + KEY_TILE) + 2 * tile_floats, sizeof(float));
    work.partial = allocate(attention->call, 1, sizeof(Partial) + rows * work.value_width * sizeof(float));
    if (!work.queries || !work.partial) {
        release(work.queries);
        release(work.partial);
        return NULL;
    }
    work.scores = work.queries + rows * work.key_width;
    work.converted = work.scores + rows * KEY_TILE;
    work.transposed = work.converted + tile_floats;

    load_queries(&work);
    memset(work.partial->values, 0, rows * work.value_width * sizeof(float));
    for (size_t row = 0; row < rows; row++) {
        // Not -infinity, which a hidden key's score could not be measured from.
        work.partial->peaks[row] = -FLT_MAX;
        totals[row] = splat(0);
    }
    for (size_t first = keys.first; first < keys.end; first += KEY_TILE) {
        if (!block->shows_tile || block->shows_tile[first / KEY_TILE]) {
            attend_tile(&work, (Span){first, min_size(first + KEY_TILE, keys.end)}, keys.end);
        }
    }
    work.partial->width = work.value_width;
    for (size_t row = 0; row < rows; row++) {
        work.partial->totals[row] = sum_of_lanes(totals[row]);
    }
    release(work.queries);
    return work.partial;
}
