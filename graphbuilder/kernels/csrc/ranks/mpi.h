// The few calls that the library makes to MPI. It finds them as it runs, so that it needs no MPI to compile,
// and works with the one that a cluster has.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// An int in MPICH and its relatives, and a pointer in Open MPI and in MPI 5's standard ABI. Either travels in
// one register, and one that MPI writes lands in the low bytes.
typedef uintptr_t Handle;

// Room for any MPI's status.
typedef struct {
    uint64_t words[8];
} Status;

typedef struct {
    Handle world, byte, errors_return;
    int thread_serialized;
    int (*Initialized)(int *);
    int (*Finalized)(int *);
    int (*Init_thread)(int *, char ***, int, int *);
    int (*Finalize)(void);
    int (*Abort)(Handle, int);
    int (*Comm_dup)(Handle, Handle *);
    int (*Comm_rank)(Handle, int *);
    int (*Comm_size)(Handle, int *);
    int (*Comm_set_errhandler)(Handle, Handle);
    int (*Isend)(const void *, int, Handle, int, int, Handle, Handle *);
    int (*Irecv)(void *, int, Handle, int, int, Handle, Handle *);
    int (*Test)(Handle *, int *, Status *);
    int (*Get_count)(const Status *, Handle, int *);
} Mpi;

extern Mpi mpi;

// Fills `mpi` from a shared library, or from one that it depends on. Returns false if that is no MPI.
bool bind_mpi(void *library);

// Binds the MPI that the process has loaded, or else loads the one that belongs to its launcher.
bool find_mpi(void);
