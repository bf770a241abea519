// What the library needs of the operating system.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

double seconds(void);
void yield_core(void);
// Sleeps for as short a time as the system can.
void nap(void);

// A lock for a few instructions.
static inline void lock(atomic_flag *flag) {
    while (atomic_flag_test_and_set(flag)) {
        yield_core();
    }
}

static inline void unlock(atomic_flag *flag) { atomic_flag_clear(flag); }

// A shared library that the process has loaded already, or NULL. A NULL name stands for the program itself.
void *loaded_library(const char *name);
// Loads a shared library, or gives NULL.
void *load_library(const char *name);
void *symbol_in(void *library, const char *name);

// Writes the path of the program that started this one, or of the one before for a `generation` of 2, and so
// on.
bool ancestor_program(int generation, char *path, size_t room);

// Keeps this library loaded until the process exits, and calls `handler` then. The status is 0 if it is
// unknown.
void call_at_exit(void (*handler)(int status));
