// Finds an MPI, and its functions and constants.
#include "mpi.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "system.h"

Mpi mpi;

// Open MPI's comes first.
static const char *const NAMES[] = {
#if defined(_WIN32)
    "libmpi.dll",
    "msmpi.dll",
    "impi.dll",
#elif defined(__APPLE__)
    "libmpi.40.dylib",
    "libmpi.12.dylib",
    "libmpi_abi.1.dylib",
#else
    "libmpi.so.40", "libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12", "libmpi_abi.so.1",
#endif
};
enum { NAME_COUNT = sizeof NAMES / sizeof NAMES[0], PATH_BYTES = 4096, MOST_WRAPPERS = 6 };

static void bind_constants(void *library, Mpi *bound) {
    int major = -1, minor;
    int (*abi_version)(int *, int *) = symbol_in(library, "MPI_Abi_get_version");
    if (abi_version && abi_version(&major, &minor) == 0 && major > 0) {
        *bound = (Mpi){.world = 0x101, .byte = 0x247, .errors_return = 0x143, .thread_serialized = 2048};
    } else if (symbol_in(library, "ompi_mpi_comm_world")) {
        // A program that is linked to Open MPI has copies of these, which are the ones in use.
        void *own = loaded_library(NULL);
        const char *names[] = {"ompi_mpi_comm_world", "ompi_mpi_byte", "ompi_mpi_errors_return"};
        Handle handles[3];
        for (size_t i = 0; i < 3; i++) {
            handles[i] = (Handle)symbol_in(symbol_in(own, names[i]) ? own : library, names[i]);
        }
        *bound = (Mpi){
            .world = handles[0], .byte = handles[1], .errors_return = handles[2], .thread_serialized = 2};
    } else {
        *bound = (Mpi){
            .world = 0x44000000, .byte = 0x4C00010D, .errors_return = 0x54000001, .thread_serialized = 2};
    }
}

bool bind_mpi(void *library) {
    if (!library) {
        return false;
    }
    Mpi bound;
    bind_constants(library, &bound);
#define BIND(name) ((bound.name = symbol_in(library, "MPI_" #name)) != NULL)
    bool is_whole = BIND(Initialized) && BIND(Finalized) && BIND(Init_thread) && BIND(Finalize) &&
                    BIND(Abort) && BIND(Comm_dup) && BIND(Comm_rank) && BIND(Comm_size) &&
                    BIND(Comm_set_errhandler) && BIND(Isend) && BIND(Irecv) && BIND(Test) && BIND(Get_count);
    if (is_whole) {
        mpi = bound;
    }
    return is_whole;
}

// Loads the kind of MPI that started this process. `folder` is empty, or ends with a slash.
static bool load_from(const char *folder) {
    bool is_open_mpi = getenv("OMPI_COMM_WORLD_SIZE"), is_mpich = !is_open_mpi && getenv("PMI_SIZE");
    for (size_t i = is_mpich ? 1 : 0; i < (is_open_mpi ? 1 : NAME_COUNT); i++) {
        char path[2 * PATH_BYTES];
        snprintf(path, sizeof path, "%s%s", folder, NAMES[i]);
        if (bind_mpi(load_library(path))) {
            return true;
        }
    }
    return false;
}

// An MPI from pip or conda is not on the loader's path. It lies in the lib/ beside its launcher's bin/.
static bool load_beside_launcher(void) {
    static const char *const launchers[] = {"/hydra_pmi_proxy", "/mpiexec", "/mpirun", "/orte", "/prte"};
    char path[PATH_BYTES];
    const char *folder = "/../lib/";
    for (int generation = 1; generation <= MOST_WRAPPERS; generation++) {
        char *name =
            ancestor_program(generation, path, sizeof path - strlen(folder)) ? strrchr(path, '/') : NULL;
        for (size_t i = 0; name && i < sizeof launchers / sizeof launchers[0]; i++) {
            if (strncmp(name, launchers[i], strlen(launchers[i])) == 0) {
                memcpy(name, folder, strlen(folder) + 1);
                return load_from(path);
            }
        }
    }
    return false;
}

bool find_mpi(void) {
    const char *named = getenv("GRAPHBUILDER_MPI_LIBRARY");
    if (named && *named) {
        return bind_mpi(load_library(named));
    }
    bool is_bound = bind_mpi(loaded_library(NULL));
    for (size_t i = 0; i < NAME_COUNT && !is_bound; i++) {
        is_bound = bind_mpi(loaded_library(NAMES[i]));
    }
    return is_bound || load_beside_launcher() || load_from("");
}
