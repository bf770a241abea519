// Carries out heads.h.
#include "heads.h"

#include "int16_codes.h"

bool view_heads(const Tensor *tensor, size_t batch, size_t heads, Span channels, Heads *view) {
    const size_t *dims = tensor->dims;
    *view = (Heads){.type = tensor->type, .data = tensor->data};
    if (tensor->rank == 4) {
        view->size = view->token_stride = dims[3];
        view->head_stride = dims[2] * dims[3];
        view->batch_stride = heads * view->head_stride;
        return dims[0] == batch && dims[1] == heads && heads > 0 && view->size > 0 && channels.end == 0;
    }
    channels.end = channels.end ? channels.end : dims[2];
    if (tensor->rank != 3 || heads == 0 || channels.first >= channels.end || channels.end > dims[2]) {
        return false;
    }
    view->size = view->head_stride = (channels.end - channels.first) / heads;
    view->token_stride = dims[2];
    view->batch_stride = dims[1] * dims[2];
    view->data = tensor->count ? (char *)view->data + channels.first * element_bytes(view->type) : view->data;
    return dims[0] == batch && channels.first + heads * view->size == channels.end;
}

bool scale_cache(Call *call, Heads *cache, size_t heads, const Tensor *channel_scales,
                 bool has_token_scales) {
    if (cache->type != INT8 && cache->type != INT16) {
        return require(call, cache->type == FLOAT32 || cache->type == FLOAT16, "a cache has a wrong type");
    }
    size_t scale_slots = has_token_scales ? sizeof(float) / element_bytes(cache->type) : 0;
    if (!require(call, cache->size > scale_slots && (has_token_scales || cache->type == INT8),
                 "a cache has no room for its tokens' scales")) {
        return false;
    }
    cache->size -= scale_slots;
    cache->has_token_scales = has_token_scales;
    cache->channel_scales = cache->type == INT8 ? channel_scales->data : NULL;
    return require(call, cache->type == INT16 || channel_scales->count == heads * cache->size,
                   "an int8 cache needs a scale for each channel");
}

Span span_attribute(const OrtKernelInfo *node, const char *name) {
    Integers given = integers_attribute(node, name);
    Span span = given.count == 2 ? (Span){(size_t)given.values[0], (size_t)given.values[1]} : (Span){0};
    release(given.values);
    return span;
}

void rotate_vector(const Rotary *rotary, size_t position, const float *from, size_t size,
                   float *restrict to) {
    size_t pairs = rotary->pairs;
    memcpy(to + 2 * pairs, from + 2 * pairs, (size - 2 * pairs) * sizeof(float));
    if (pairs == 0) {
        return;
    }
    const float *cos = rotary->cos + position * pairs, *sin = rotary->sin + position * pairs;
    if (rotary->is_interleaved) {
        for (size_t i = 0; i < pairs; i++) {
            to[2 * i] = from[2 * i] * cos[i] - from[2 * i + 1] * sin[i];
            to[2 * i + 1] = from[2 * i + 1] * cos[i] + from[2 * i] * sin[i];
        }
    } else {
        for (size_t i = 0; i < pairs; i++) {
            to[i] = from[i] * cos[i] - from[pairs + i] * sin[i];
            to[pairs + i] = from[pairs + i] * cos[i] + from[i] * sin[i];
        }
    }
}

// The token's scale that brings the vector's largest code to 127. NaN and infinity pass into it.
static float int8_scale(const float *vector, const float *channel_scales, size_t size) {
    float peak = LEAST_LENGTH;
    for (size_t i = 0; i < size; i++) {
        float code = fabsf(vector[i] / channel_scales[i]);
        peak = code > peak || isnan(code) ? code : peak;
    }
    return peak / INT8_MAX;
}

static void round_to_int8(const float *vector, const float *channel_scales, float scale, size_t size,
                          int8_t *restrict codes) {
    for (size_t i = 0; i < size; i++) {
        float code = rintf(vector[i] / (channel_scales[i] * scale));
        codes[i] = (int8_t)(code > INT8_MAX ? INT8_MAX : code > INT8_MIN ? code : INT8_MIN);
    }
}

void store_vector(const Heads *cache, size_t sequence, size_t head, size_t slot, const float *vector) {
    void *to = vector_at(cache, sequence, head, slot);
    size_t size = cache->size;
    float scale = 1;
    if (cache->type == FLOAT32) {
        memcpy(to, vector, size * sizeof(float));
    } else if (cache->type == FLOAT16) {
        for (size_t i = 0; i < size; i++) {
            ((uint16_t *)to)[i] = float_to_half(vector[i]);
        }
    } else if (cache->type == INT16) {
        scale = round_to_int16(vector, size, to);
    } else {
        const float *channel_scales = cache->channel_scales + head * size;
        scale = cache->has_token_scales ? int8_scale(vector, channel_scales, size) : 1;
        round_to_int8(vector, channel_scales, scale, size, to);
    }
    if (cache->has_token_scales) {
        memcpy((char *)to + size * element_bytes(cache->type), &scale, sizeof scale);
    }
}
