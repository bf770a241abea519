// Rotary position embedding, for the queries and for the keys that enter a cache.
#include "attention.h"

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
