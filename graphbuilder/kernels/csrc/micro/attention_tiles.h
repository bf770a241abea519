// The two products of attention, on one tile of keys: a KeyKernel makes the scores, and a ValueKernel sums
// the values. Each takes and gives floats, whatever it multiplies in.
//
// Their operands are 32-bit words, each a float or a pair of int16 codes. Keys lie along the lanes.
#pragma once

#include "attention.h"
#include "vector.h"

#define load_floats FOR_ISA(load_floats)
#define round_weights FOR_ISA(round_weights)
#define transpose_keys FOR_ISA(transpose_keys)

typedef struct {
    float *data;
    size_t stride;
} Rows;

// Up to KEY_TILE keys or values, as a kernel has loaded them.
typedef struct {
    const Heads *heads;
    // The first of its `count` vectors.
    const char *source;
    size_t count;
    // The words of a loaded query, or the floats of a row's sums. It is a multiple of LANES.
    size_t width;
    // For few queries, keys stay as they lie, and each score is summed across lanes.
    bool is_transposed;
    Rows words;
    alignas(CACHE_LINE) float scales[KEY_TILE];
    // Each has room for a tile of floats. The other tile shares `scratch`, which has twice that.
    float *room, *scratch;
} Tile;

enum { PREFETCHED_AT_ONCE = 4 * CACHE_LINE };

// Pieces of memory that a product asks for one by one while it computes, so that the next tile arrives in
// time.
typedef struct {
    const char *start;
    size_t pieces, stride, bytes;
} Upcoming;

// Up to BAND_ROWS rows. Each array has room for LANES more.
typedef struct {
    size_t rows;
    const float *queries, *query_scales;
    // [rows, KEY_TILE]: the scores, and then their exponentials.
    float *scores;
    // Each row's sums of values, and what they are multiplied by before this tile's are added.
    float *sums;
    const float *kept;
} Band;

typedef struct KeyKernel {
    // A query's size is padded to a multiple of so many channels, which take so many words.
    size_t channels, words;
    // From so many rows, transposing the keys costs less than summing across lanes for every score.
    size_t transposing_rows;
    // Converts a padded query, and returns its scale.
    float (*load_query)(const float *query, size_t size, float *words);
    void (*load)(Tile *keys);
    void (*score)(const Band *band, const Tile *keys, Upcoming upcoming);
} KeyKernel;

typedef struct ValueKernel {
    void (*load)(Tile *values);
    // It may overwrite the band's scores.
    void (*weigh)(const Band *band, const Tile *values, Upcoming upcoming);
} ValueKernel;

extern const KeyKernel FOR_ISA(float_keys), FOR_ISA(int16_keys), FOR_ISA(byte_keys);
extern const ValueKernel FOR_ISA(float_values), FOR_ISA(int16_values), FOR_ISA(widened_values),
    FOR_ISA(byte_values);

// A tile's vectors as KEY_TILE rows of `width` floats, times their tokens' scales. They are read in place if
// they can be, and else converted into `room` and padded with zeros.
Rows load_floats(const Tile *tile, size_t width, float *room);

// Makes these rows the tile's words, transposed if the tile asks for that.
void transpose_keys(Tile *keys, Rows rows);

// In a tile of 16-bit values, a word pairs a token with the one LANES after it, so that a row of weights can
// be paired without moving any across lanes. This is the first token of word number `word`.
INLINE size_t first_of_pair(size_t word) { return word + word / LANES * LANES; }

INLINE size_t count_pairs(const Tile *values) { return round_up(values->count, (size_t)2 * LANES) / 2; }

// Rounds a band's weights to int16 pairs, in place, and gives each row's scale.
void round_weights(const Band *band, const Tile *values, float scales[BAND_ROWS]);
