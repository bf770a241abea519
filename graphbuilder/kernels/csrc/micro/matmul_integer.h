// The activations of the products with 4-bit and 8-bit weights: 8 bits each, with one scale for each block.
#pragma once

#include "strips.h"

#define prepare_for_int4 FOR_ISA(prepare_for_int4)
#define prepare_for_int8 FOR_ISA(prepare_for_int8)
#define unpack_int4 FOR_ISA(unpack_int4)

enum { CHUNK_WORDS = CHUNK / 4, UNPACKED_CHUNK_BYTES = 2 * HALVES_BYTES + CHUNK_WORDS * WORDS_BYTES };

// CHUNK activations of one row. In a tile, the rows' chunks alternate. Only a block's first has its numbers.
typedef struct {
    // For 4-bit weights, the even inputs and then the odd ones.
    int8_t codes[CHUNK];
    float scale;
    // The sum of the block's rounded activations, and what the weights' middle code makes of that.
    float sum, correction;
} Chunk;

void prepare_for_int4(const Matrix *matrix, const float *x, size_t rows, void *tile);
void prepare_for_int8(const Matrix *matrix, const float *x, size_t rows, void *tile);

// Spreads a panel's 4-bit codes to a byte each.
void unpack_int4(const Matrix *matrix, const uint8_t *blocks, uint8_t *unpacked);

// Adds one row's dot products with a block, whose weights have these scales, to that row's sums.
INLINE vfloat add_dots(vfloat sums, vint dots, const Chunk *chunk, vfloat scales) {
    vfloat scaled = multiply_add(to_floats(dots), splat(chunk->scale), splat(chunk->correction));
    return multiply_add(scaled, scales, sums);
}
