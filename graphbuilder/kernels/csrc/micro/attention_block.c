// Flash attention for one block of rows: scores, mask, online softmax and values, a tile of keys at a time.
#include <float.h>

#include "attention_tiles.h"
#include "elementary.h"

enum { EXPONENTIALS = 4 };

// What a row stands for, and the keys that it can see.
typedef struct {
    size_t query, head;
    Span reach;
} RowPlace;

typedef struct {
    const Attention *attention;
    const RowBlock *block;
    Partial partial;
    Tile keys, values;
    // The queries as the kernel has loaded them, and one band's scores.
    float *queries, *query_scales, *scores;
    // Each row's sum of weights, spread over the lanes.
    vfloat *totals;
    RowPlace *places;
} Workspace;

// The queries take the softmax's scale and the keys' channels', which spares every key those multiplications.
static void load_queries(const Workspace *work) {
    const Attention *attention = work->attention;
    const RowBlock *block = work->block;
    size_t group = group_size(attention), size = attention->q.size;
    size_t padded = round_up(size, block->kernel->keys->channels);
    size_t first_position = attention->sequences[block->sequence].first_position;
    const float *channel_scales = attention->k.channel_scales;
    float *restrict scaled = memset(work->keys.scratch, 0, padded * sizeof(float)), scale = attention->scale;
    for (size_t row = 0; row < block->rows; row++) {
        size_t query = (block->first_row + row) / group;
        size_t head = block->kv_head * group + (block->first_row + row) % group;
        work->places[row] = (RowPlace){query, head, keys_in_reach(attention, block->sequence, query)};
        rotate_vector(&attention->rotary, first_position + query,
                      vector_at(&attention->q, block->sequence, head, query), size, scaled);
        for (size_t i = 0; i < size; i++) {
            scaled[i] *= channel_scales ? scale * channel_scales[block->kv_head * size + i] : scale;
        }
        work->query_scales[row] =
            block->kernel->keys->load_query(scaled, padded, work->queries + row * work->keys.width);
    }
}

// Caps a row's scores, applies the mod, and hides the keys that are out of its reach.
static void finish_scores(const Workspace *work, RowPlace place, Span tile, float *scores) {
    const Attention *attention = work->attention;
    float cap = attention->softcap;
    for (size_t i = 0; cap > 0 && i < KEY_TILE; i++) {
        scores[i] = cap * hyperbolic_tangent(scores[i] * (1 / cap));
    }
    if (attention->mod) {
        Operand operands[MAX_OPERANDS];
        operands_at(attention, work->block->sequence, place.head, place.query, operands);
        require(attention->call, attention->mod->apply(operands, tile.first, tile.end, scores),
                "a score_mod or mask_mod divided by zero, or looked outside a table");
    }
    int first = (int)(max_size(place.reach.first, tile.first) - tile.first);
    int end = (int)(min_size(place.reach.end, tile.end) - tile.first);
    if (first > 0 || end < KEY_TILE) {
        for (int i = 0; i < KEY_TILE; i++) {
            scores[i] = i >= first && i < end ? scores[i] : -INFINITY;
        }
    }
}

// Turns `count` vectors of x <= 0 into exp(x), as 2^n * 2^r with a polynomial for the second factor. It is 0
// from -88 down. The vectors go through each step together, since one alone would wait for its own results.
INLINE void exponentiate(const size_t count, vfloat *x) {
    static const float series[] = {1, 0.69314698f, 0.24022242f, 5.5507337e-2f, 9.6715128e-3f, 1.3264727e-3f};
    const vfloat log2_e = splat(1.44269504f), shift = splat(ROUNDER + 127);
    vfloat biased[EXPONENTIALS], r[EXPONENTIALS];
    UNROLL for (size_t i = 0; i < count; i++) { x[i] = maximum(splat(-88), x[i]); }
    UNROLL for (size_t i = 0; i < count; i++) { biased[i] = multiply_add(x[i], log2_e, shift); }
    UNROLL for (size_t i = 0; i < count; i++) { r[i] = multiply_add(x[i], log2_e, shift - biased[i]); }
    UNROLL for (size_t i = 0; i < count; i++) { x[i] = splat(series[5]); }
    UNROLL for (size_t power = 5; power-- > 0;) {
        UNROLL for (size_t i = 0; i < count; i++) { x[i] = multiply_add(r[i], x[i], splat(series[power])); }
    }
    UNROLL for (size_t i = 0; i < count; i++) { x[i] *= (vfloat)((vint)biased[i] << 23); }
}

// Takes the largest scores of up to LANES rows into their peaks. Returns what their sums shrink by.
static vfloat raise_peaks(const float *scores, size_t rows, float *peaks) {
    vfloat largest[LANES], before = load(peaks);
    for (size_t row = 0; row < LANES; row++) {
        vfloat own = splat(-FLT_MAX);
        if (row < rows) {
            UNROLL for (size_t i = 0; i < KEY_TILE; i += LANES) {
                own = maximum(load(scores + row * KEY_TILE + i), own);
            }
        }
        largest[row] = own;
    }
    vfloat after = maximum(maxima_of_lanes(largest), before);
    store(peaks, after);
    vfloat kept = before - after;
    exponentiate(1, &kept);
    return kept;
}

// Turns the scores of the rows from `first` on into weights, and fills `kept`.
static void softmax_band(const Workspace *work, size_t first, size_t rows, float *kept) {
    float *peaks = work->partial.peaks + first, *scores = work->scores;
    vfloat *totals = work->totals + first;
    for (size_t row = 0; row < rows; row += LANES) {
        store(kept + row, raise_peaks(scores + row * KEY_TILE, rows - row, peaks + row));
    }
    for (size_t row = 0; row < rows; row++, scores += KEY_TILE) {
        vfloat total = totals[row] * kept[row], peak = splat(peaks[row]);
        for (float *own = scores; own < scores + KEY_TILE; own += (size_t)EXPONENTIALS * LANES) {
            vfloat weights[EXPONENTIALS];
            UNROLL for (size_t i = 0; i < EXPONENTIALS; i++) { weights[i] = load(own + i * LANES) - peak; }
            exponentiate(EXPONENTIALS, weights);
            UNROLL for (size_t i = 0; i < EXPONENTIALS; i++) {
                store(own + i * LANES, weights[i]);
                total += weights[i];
            }
        }
        totals[row] = total;
    }
}

// Up to `most` vectors from token `first` on. They may be the next split's, which this thread is likely to
// take.
static Upcoming upcoming(const Workspace *work, const Heads *heads, size_t first, size_t most) {
    const RowBlock *block = work->block;
    size_t end = work->places[block->rows - 1].reach.end;
    size_t tokens = first < end ? min_size(end - first, most) : 0, stride = token_bytes(heads);
    const char *start = tokens ? vector_at(heads, block->sequence, block->kv_head, first) : NULL;
    if (vector_bytes(heads) < stride) {
        return (Upcoming){start, tokens, stride, vector_bytes(heads)};
    }
    return (Upcoming){start, divide_up(tokens * stride, PREFETCHED_AT_ONCE), PREFETCHED_AT_ONCE,
                      PREFETCHED_AT_ONCE};
}

static Tile *placed_at(Tile *tile, const RowBlock *block, Span tokens) {
    tile->source = vector_at(tile->heads, block->sequence, block->kv_head, tokens.first);
    tile->count = tokens.end - tokens.first;
    return tile;
}

// The rows that can see any of a tile. Reach only ever moves forward from row to row.
static Span rows_in_reach(const Workspace *work, Span tile) {
    Span rows = {0, work->block->rows};
    while (rows.first < rows.end && work->places[rows.first].reach.end <= tile.first) {
        rows.first++;
    }
    while (rows.first < rows.end && work->places[rows.end - 1].reach.first >= tile.end) {
        rows.end--;
    }
    return rows;
}

// The rows from `first` on that fit a band, short of `end`.
static Band band_from(const Workspace *work, size_t first, size_t end, const float *kept) {
    return (Band){.rows = min_size(BAND_ROWS, end - first),
                  .queries = work->queries + first * work->keys.width,
                  .query_scales = work->query_scales + first,
                  .scores = work->scores,
                  .sums = work->partial.values + first * work->values.width,
                  .kept = kept};
}

// Each band of so many rows asks for a share of the next tile.
static size_t share_of_a_band(size_t rows) {
    return divide_up(KEY_TILE, max_size(divide_up(rows, BAND_ROWS), 1));
}

static void attend_tile(Workspace *work, Span tile) {
    const Attention *attention = work->attention;
    const RowBlock *block = work->block;
    const AttentionKernel *kernel = block->kernel;
    Span rows = rows_in_reach(work, tile);
    size_t share = share_of_a_band(rows.end - rows.first), next = tile.end;
    kernel->values->load(placed_at(&work->values, block, tile));
    kernel->keys->load(placed_at(&work->keys, block, tile));
    for (size_t first = rows.first; first < rows.end; first += BAND_ROWS, next += share) {
        float kept[BAND_ROWS];
        Band band = band_from(work, first, rows.end, kept);
        kernel->keys->score(&band, &work->keys, upcoming(work, &attention->k, next, share));
        const RowPlace *places = work->places + first;
        bool sees_all =
            places[0].reach.end >= tile.first + KEY_TILE && places[band.rows - 1].reach.first <= tile.first;
        for (size_t row = 0; row < band.rows && (attention->mod || attention->softcap > 0 || !sees_all);
             row++) {
            finish_scores(work, places[row], tile, work->scores + row * KEY_TILE);
        }
        softmax_band(work, first, band.rows, kept);
        kernel->values->weigh(&band, &work->values, upcoming(work, &attention->v, next, share));
    }
}

// Makes the workspace's arrays. Those that its partial result does not hold are freed with `work->queries`.
static bool allocate_workspace(Workspace *work) {
    const Attention *attention = work->attention;
    const KeyKernel *kernel = work->block->kernel->keys;
    size_t rows = round_up(work->block->rows, WIDEST_VECTOR) + WIDEST_VECTOR;
    size_t key_width = divide_up(attention->k.size, kernel->channels) * kernel->words;
    size_t value_width = round_up(attention->v.size, LANES);
    size_t tile_floats = KEY_TILE * round_up(max_size(attention->k.size, value_width), (size_t)4 * LANES);
    size_t row_floats = key_width + LANES + 1 + sizeof(RowPlace) / sizeof(float);
    size_t band_floats = (size_t)BAND_ROWS * KEY_TILE;
    float *sums = allocate(attention->call, rows, (value_width + 2) * sizeof(float));
    work->queries =
        allocate(attention->call, rows * row_floats + band_floats + 4 * tile_floats, sizeof(float));
    work->partial = (Partial){.values = sums, .width = value_width};
    if (!sums || !work->queries) {
        return false;
    }
    work->partial.peaks = sums + rows * value_width;
    work->partial.totals = work->partial.peaks + rows;
    work->scores = work->queries + rows * key_width;
    float *room = work->scores + band_floats, *scratch = room + 2 * tile_floats;
    work->keys = (Tile){.heads = &attention->k, .width = key_width, .room = room, .scratch = scratch};
    work->values =
        (Tile){.heads = &attention->v, .width = value_width, .room = room + tile_floats, .scratch = scratch};
    work->keys.is_transposed = rows_per_head(attention, work->block->sequence) >= kernel->transposing_rows;
    work->totals = (vfloat *)(scratch + 2 * tile_floats);
    work->places = (RowPlace *)(work->totals + rows);
    work->query_scales = (float *)(work->places + rows);
    return true;
}

Partial FOR_ISA(attend_block)(const Attention *attention, const RowBlock *block, Span keys) {
    Workspace work = {.attention = attention, .block = block};
    if (allocate_workspace(&work)) {
        load_queries(&work);
        memset(work.partial.values, 0, block->rows * work.partial.width * sizeof(float));
        for (size_t row = 0; row < block->rows + LANES; row++) {
            // Not -infinity, which a hidden key's score could not be measured from.
            work.partial.peaks[row] = -FLT_MAX;
            work.totals[row] = splat(0);
        }
        for (size_t first = keys.first; first < keys.end; first += KEY_TILE) {
            if (!block->shows_tile || block->shows_tile[first / KEY_TILE]) {
                attend_tile(&work, (Span){first, min_size(first + KEY_TILE, keys.end)});
            }
        }
        for (size_t row = 0; row < block->rows; row += LANES) {
            store(work.partial.totals + row, sums_of_lanes(work.totals + row));
        }
    }
    release(work.queries);
    return work.partial;
}

static void score_tile(Workspace *work, Span tile, const float *weights, float *sums, size_t stride) {
    const Attention *attention = work->attention;
    const RowBlock *block = work->block;
    size_t share = share_of_a_band(block->rows), next = tile.end;
    block->kernel->keys->load(placed_at(&work->keys, block, tile));
    for (size_t first = 0; first < block->rows; first += BAND_ROWS, next += share) {
        Band band = band_from(work, first, block->rows, NULL);
        block->kernel->keys->score(&band, &work->keys, upcoming(work, &attention->k, next, share));
        for (size_t row = 0; row < band.rows; row++) {
            RowPlace place = work->places[first + row];
            float *scores = work->scores + row * KEY_TILE;
            float *own = sums + (place.query - work->places[0].query) * stride + tile.first;
            size_t at = (block->sequence * attention->heads + place.head) * attention->queries + place.query;
            vfloat weight = splat(weights ? weights[at] : 1);
            if (attention->mod) {
                finish_scores(work, place, tile, scores);
            }
            UNROLL for (size_t i = 0; i < KEY_TILE; i += LANES) {
                store(own + i, multiply_add(load(scores + i), weight, load(own + i)));
            }
        }
    }
}

void FOR_ISA(score_block)(const Attention *attention, const RowBlock *block, Span keys, const float *weights,
                          float *sums, size_t stride) {
    Workspace work = {.attention = attention, .block = block};
    if (allocate_workspace(&work)) {
        load_queries(&work);
        for (size_t first = keys.first; first < keys.end; first += KEY_TILE) {
            score_tile(&work, (Span){first, min_size(first + KEY_TILE, keys.end)}, weights, sums, stride);
        }
    }
    release(work.queries);
    release(work.partial.values);
}
