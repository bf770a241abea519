// Carries out system.h, on Windows and on POSIX systems.
#define _GNU_SOURCE // NOLINT(*-reserved-identifier)
#include "system.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void (*exit_handler)(int status);

#ifdef __GLIBC__
static void run_exit_handler(int status, void *unused) { exit_handler(status); }
static void install_exit_handler(void) { on_exit(run_exit_handler, NULL); }
#else
static void run_exit_handler(void) { exit_handler(0); }
static void install_exit_handler(void) { atexit(run_exit_handler); }
#endif

#ifdef _WIN32
#include <windows.h>

double seconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
}

void yield_core(void) { SwitchToThread(); }
void nap(void) { Sleep(1); }
void *loaded_library(const char *name) { return GetModuleHandleA(name); }
void *load_library(const char *name) { return LoadLibraryExA(name, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS); }
void *symbol_in(void *library, const char *name) { return (void *)GetProcAddress(library, name); }
bool ancestor_program(int generation, char *path, size_t room) { return false; }

static void stay_loaded(void) {
    HMODULE own;
    GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS,
                       (const char *)&exit_handler, &own);
}

#else
#include <dlfcn.h>
#include <sched.h>
#include <time.h>
#include <unistd.h>

double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void yield_core(void) { sched_yield(); }
void nap(void) { nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL); }
void *loaded_library(const char *name) { return dlopen(name, RTLD_NOW | (name ? RTLD_NOLOAD : 0)); }
// Open MPI's plugins look for its symbols among the global ones.
void *load_library(const char *name) { return dlopen(name, RTLD_NOW | RTLD_GLOBAL); }
void *symbol_in(void *library, const char *name) { return dlsym(library, name); }

// 0 where there is no /proc.
static long parent_of(long process) {
    char text[512];
    snprintf(text, sizeof text, "/proc/%ld/stat", process);
    FILE *file = fopen(text, "r");
    if (!file) {
        return 0;
    }
    // The line is "pid (name) state parent ...", and the name may hold anything.
    const char *name_end = fgets(text, sizeof text, file) ? strrchr(text, ')') : NULL;
    fclose(file);
    return name_end ? strtol(name_end + strlen(") S "), NULL, 10) : 0;
}

bool ancestor_program(int generation, char *path, size_t room) {
    long process = getpid();
    for (int i = 0; i < generation; i++) {
        process = parent_of(process);
    }
    char link[64];
    snprintf(link, sizeof link, "/proc/%ld/exe", process);
    // readlink writes no terminator.
    memset(path, 0, room);
    return readlink(link, path, room - 1) > 0;
}

static void stay_loaded(void) {
    Dl_info own;
    if (dladdr((const void *)&exit_handler, &own)) {
        dlopen(own.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
    }
}

#endif

void call_at_exit(void (*handler)(int status)) {
    exit_handler = handler;
    stay_loaded();
    install_exit_handler();
}
