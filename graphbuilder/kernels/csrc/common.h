// Sizes, templates and prefetching, for any instruction set.
#pragma once

#include <stdalign.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

// A function with `const` sizes among its parameters is a template: inlined, its loops unroll into registers.
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

// Calls function(n, ...) with n as a constant, which makes a copy of the template for each n up to `most`.
#define WITH_CONSTANT(n, most, function, ...) \
    do { \
        CALL_IF(1, n, most, function, __VA_ARGS__); \
        CALL_IF(2, n, most, function, __VA_ARGS__); \
        CALL_IF(3, n, most, function, __VA_ARGS__); \
        CALL_IF(4, n, most, function, __VA_ARGS__); \
        CALL_IF(5, n, most, function, __VA_ARGS__); \
        CALL_IF(6, n, most, function, __VA_ARGS__); \
    } while (0)
#define CALL_IF(constant, n, most, function, ...) \
    ((constant) <= (most) && (n) == (constant) ? function(constant, __VA_ARGS__) : (void)0)

// WIDEST_VECTOR counts 32-bit lanes.
enum { CACHE_LINE = 64, WIDEST_VECTOR = 16 };

INLINE size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t max_size(size_t a, size_t b) { return a > b ? a : b; }
INLINE size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }
INLINE size_t round_up(size_t a, size_t b) { return divide_up(a, b) * b; }

// Asks the L2 cache for `bytes` bytes, `distance` past `from`. They need not exist.
INLINE void prefetch(const void *from, size_t distance, const size_t bytes) {
    UNROLL for (size_t at = 0; at < bytes; at += CACHE_LINE) {
        __builtin_prefetch((const void *)((uintptr_t)from + distance + at), 0, 2); // NOLINT(*-int-to-ptr)
    }
}
