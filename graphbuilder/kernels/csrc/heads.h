// Queries, keys and values as vectors by sequence, head and token, and how a cache stores them.
#pragma once

#include "op.h"

typedef struct {
    size_t first, end;
} Span;

// Vectors of `size` elements. The strides count elements.
//
// An integer element is a code. It stands for itself times its channel's scale and its token's.
typedef struct {
    ElementType type;
    void *data;
    size_t size, batch_stride, head_stride, token_stride;
    // [heads, size], or NULL for ones.
    const float *channel_scales;
    // A float follows each vector: its token's scale.
    bool has_token_scales;
} Heads;

// Tables [positions, pairs]. Pair i is the channels (2i, 2i + 1) if interleaved, and else (i, i + pairs).
typedef struct {
    const float *cos, *sin;
    size_t pairs;
    bool is_interleaved;
} Rotary;

INLINE void *vector_at(const Heads *heads, size_t sequence, size_t head, size_t token) {
    size_t at = sequence * heads->batch_stride + head * heads->head_stride + token * heads->token_stride;
    return (char *)heads->data + at * element_bytes(heads->type);
}

INLINE size_t token_bytes(const Heads *heads) { return heads->token_stride * element_bytes(heads->type); }

// A vector's own bytes, with its scale.
INLINE size_t vector_bytes(const Heads *heads) {
    return heads->size * element_bytes(heads->type) + (heads->has_token_scales ? sizeof(float) : 0);
}

INLINE float token_scale(const Heads *heads, const void *vector) {
    float scale = 1;
    if (heads->has_token_scales) {
        memcpy(&scale, (const char *)vector + heads->size * element_bytes(heads->type), sizeof scale);
    }
    return scale;
}

INLINE size_t tokens_of(const Tensor *tensor) { return tensor->dims[tensor->rank - 2]; }

// Sees a tensor [batch, heads, tokens, size], or [batch, tokens, heads * size], as Heads. Of the second kind,
// it can see only some `channels`; an empty span stands for all. Returns false if the tensor does not fit.
bool view_heads(const Tensor *tensor, size_t batch, size_t heads, Span channels, Heads *view);

// Says how a cache of codes is scaled, and leaves one of floats as it is. Fails the call if they do not fit.
bool scale_cache(Call *call, Heads *cache, size_t heads, const Tensor *channel_scales, bool has_token_scales);

// The span that the attribute `name` holds as two numbers, or an empty one.
Span span_attribute(const OrtKernelInfo *node, const char *name);

// Copies a vector of `size` floats, and turns it to a position that the tables hold.
void rotate_vector(const Rotary *rotary, size_t position, const float *from, size_t size, float *restrict to);

// Writes a vector of floats to a slot of a cache, in the cache's own type.
void store_vector(const Heads *cache, size_t sequence, size_t head, size_t slot, const float *vector);
