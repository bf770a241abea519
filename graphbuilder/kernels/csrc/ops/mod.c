// The mods that an Attention node can name: two for dense masks, those that were compiled into the library,
// and those that were registered since.
#include "mod.h"

#include <math.h>
#include <stdatomic.h>

#include "library.h"

enum { BOOLEAN_MASK = 1, ADDITIVE_MASK, MAX_REGISTERED = 4096 };

static bool any_true(const Operand *operands, size_t first, size_t end) {
    const uint8_t *mask = operands[0].data;
    uint8_t any = 0;
    for (size_t key = first; key < end; key++) {
        any |= mask[key];
    }
    return any;
}

static bool hide_false(const Operand *operands, size_t first, size_t end, float *restrict scores) {
    const uint8_t *mask = operands[0].data;
    for (size_t key = first; key < end; key++) {
        scores[key - first] = mask[key] ? scores[key - first] : -INFINITY;
    }
    return true;
}

static bool any_above_minus_infinity(const Operand *operands, size_t first, size_t end) {
    const float *bias = operands[0].data;
    int any = 0;
    for (size_t key = first; key < end; key++) {
        any |= bias[key] != -INFINITY;
    }
    return any;
}

static bool add_bias(const Operand *operands, size_t first, size_t end, float *restrict scores) {
    const float *bias = operands[0].data;
    for (size_t key = first; key < end; key++) {
        scores[key - first] = bias[key] == -INFINITY ? -INFINITY : scores[key - first] + bias[key];
    }
    return true;
}

static const Mod boolean_mask = {BOOLEAN_MASK, 1, {{BOOL, PER_KEY}}, {{any_true, 1}}, hide_false};
static const Mod additive_mask = {
    ADDITIVE_MASK, 1, {{FLOAT32, PER_KEY}}, {{any_above_minus_infinity, 1}}, add_bias};

static _Atomic(const Mod *) registered[MAX_REGISTERED] = {&boolean_mask, &additive_mask};

const Mod *find_mod(int64_t id) {
    for (const Mod *const *mod = contents.mods; *mod; mod++) {
        if ((*mod)->id == id) {
            return *mod;
        }
    }
    for (size_t i = 0; i < MAX_REGISTERED && registered[i]; i++) {
        if (registered[i]->id == id) {
            return registered[i];
        }
    }
    return NULL;
}

// Returns false if there is no room. The mod must stay loaded for good.
EXPORT bool register_mod(const Mod *mod) {
    for (size_t i = 0; i < MAX_REGISTERED; i++) {
        const Mod *none = NULL;
        if (atomic_compare_exchange_strong(&registered[i], &none, mod)) {
            return true;
        }
    }
    return false;
}
