// The two matrix products of attention, on one tile of keys. Every width is a multiple of LANES.
#pragma once

#include "attention.h"
#include "vector.h"

#define load_tile FOR_ISA(load_tile)
#define score_tile FOR_ISA(score_tile)
#define weigh_tile FOR_ISA(weigh_tile)

typedef struct {
    float *data;
    size_t stride;
} Rows;

// Memory that a product asks for bit by bit while it computes, so that the next tile arrives in time.
typedef struct {
    const void *start;
    size_t bytes;
} Upcoming;

// Vectors `first` to `first + count` of a head, as KEY_TILE rows of floats. They are read in place if they
// can be, and else converted into `scratch` and padded with zeros.
Rows load_tile(const Heads *heads, size_t sequence, size_t head, Span tokens, float *scratch);

// scores[rows, KEY_TILE] = queries[rows, width] @ keys.T. `scratch` holds a tile.
void score_tile(Rows queries, size_t rows, Rows keys, size_t width, float *scores, float *scratch,
                Upcoming upcoming);

// sums[rows, width] += weights[rows, count] @ values. The rows of `weights` are KEY_TILE apart.
void weigh_tile(float *weights, size_t rows, size_t count, Rows values, size_t width, float *sums,
                Upcoming upcoming);
