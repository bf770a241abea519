// The mods that an Attention node can name: two for dense masks, and those that were compiled and registered.
#include "mod.h"

#include <math.h>
#include <stdatomic.h>

#include "op.h"

enum { BOOLEAN_MASK = 1, ADDITIVE_MASK, FIRST_REGISTERED, MAX_MODS = 4096 };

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

static const Mod boolean_mask = {1, {{BOOL, PER_KEY}}, {{any_true, 1}}, hide_false};
static const Mod additive_mask = {1, {{FLOAT32, PER_KEY}}, {{any_above_minus_infinity, 1}}, add_bias};

static _Atomic(const Mod *) mods[MAX_MODS] = {[BOOLEAN_MASK] = &boolean_mask,
                                              [ADDITIVE_MASK] = &additive_mask};
static atomic_size_t next_number = FIRST_REGISTERED;

const Mod *mod_numbered(size_t number) { return number < MAX_MODS ? mods[number] : NULL; }

// Returns the mod's number, or 0 if there is no room. The mod must stay loaded for good.
EXPORT size_t register_mod(const Mod *mod) {
    size_t number = next_number++;
    if (number >= MAX_MODS) {
        return 0;
    }
    mods[number] = mod;
    return number;
}
