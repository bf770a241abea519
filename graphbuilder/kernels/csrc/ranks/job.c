// The transport over MPI, and the job that a packed folder joins.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "link.h"
#include "mpi.h"
#include "system.h"

// MPI counts bytes in an int, so a larger transfer goes in pieces. Every MPI has so many tags.
#ifndef PIECE_BYTES
#define PIECE_BYTES (1 << 30)
#endif
enum { TAGS = 1 << 15, FAILURE_STATUS = 2, DEFAULT_TIMEOUT = 600 };

static int piece_of(const Transfer *transfer) {
    return (int)min_size(transfer->bytes - transfer->bytes_moved, PIECE_BYTES);
}

static void start(Call *call, Link *link, Transfer *transfer) {
    char *piece = transfer->bytes ? (char *)transfer->data + transfer->bytes_moved : NULL;
    int bytes = piece_of(transfer), peer = (int)transfer->peer, tag = (int)(transfer->number % TAGS);
    transfer->request = 0;
    int error = transfer->is_send
                    ? mpi.Isend(piece, bytes, mpi.byte, peer, tag, link->channel, &transfer->request)
                    : mpi.Irecv(piece, bytes, mpi.byte, peer, tag, link->channel, &transfer->request);
    require(call, !error, "MPI could not start a transfer");
}

static void advance(Call *call, Link *link, Transfer *transfer) {
    int has_ended = 0, bytes = piece_of(transfer);
    Status status;
    if (mpi.Test(&transfer->request, &has_ended, &status)) {
        fail(call, "the link to rank %zu is lost, or the ranks' tensors differ in size", transfer->peer);
    } else if (has_ended) {
        if (!transfer->is_send) {
            mpi.Get_count(&status, mpi.byte, &bytes);
        }
        require(call, bytes == piece_of(transfer), "the ranks' tensors differ in size");
        transfer->bytes_moved += (size_t)bytes;
        transfer->is_done = transfer->bytes_moved == transfer->bytes;
        if (!transfer->is_done && !call->failure) {
            start(call, link, transfer);
        }
    }
}

static Link *link_over(Handle communicator, double timeout) {
    static const Transport transport = {.start = start, .advance = advance};
    int rank = 0, ranks = 0;
    mpi.Comm_rank(communicator, &rank);
    mpi.Comm_size(communicator, &ranks);
    return new_link(&transport, communicator, (size_t)rank, (size_t)ranks, timeout);
}

// For our own runtime, which has loaded `library` and made the communicator. NULL if that is no MPI.
EXPORT Link *open_mpi_link(void *library, Handle communicator, double timeout) {
    return bind_mpi(library) ? link_over(communicator, timeout) : NULL;
}

static Link *job;
static bool has_started_mpi;

static void end_job(const char *label, const char *message) {
    fprintf(stderr, "graphbuilder: rank %zu failed in %s: %s\n", job->rank, label, message);
    fflush(NULL);
    // The launcher may drop what it has not passed on yet.
    for (double start = seconds(); seconds() - start < 0.2;) {
        nap();
    }
    mpi.Abort(mpi.world, FAILURE_STATUS);
}

void end_job_on_failure(const Call *call, const Link *link) {
    if (call->failure && link && link == job) {
        end_job(link->label, api->GetErrorMessage(call->failure));
    }
}

static void leave_job(int status) {
    int is_finalized = 0;
    mpi.Finalized(&is_finalized);
    if (is_finalized) {
        return;
    }
    if (job->ranks > 1 && (status != 0 || job->is_in_step)) {
        end_job("its program", status ? "it exits with an error" : "it exits in the middle of a step");
    }
    if (has_started_mpi) {
        Call call = {0};
        job->timeout = INFINITY;
        say_goodbye(&call, job);
        end_job_on_failure(&call, job);
        mpi.Finalize();
    }
}

static void join_job(Call *call) {
    if (!require(
            call, find_mpi(),
            "this graph is one of several ranks, and no MPI was found; start the program with mpiexec, or "
            "name MPI's library in GRAPHBUILDER_MPI_LIBRARY")) {
        return;
    }
    int is_initialized = 0, provided;
    mpi.Initialized(&is_initialized);
    has_started_mpi = !is_initialized;
    // A communicator of our own, so that our messages never meet the host's.
    Handle own = 0;
    if (!require(call, is_initialized || !mpi.Init_thread(NULL, NULL, mpi.thread_serialized, &provided),
                 "MPI could not start") ||
        !require(call, !mpi.Comm_dup(mpi.world, &own), "MPI could not make a communicator")) {
        return;
    }
    mpi.Comm_set_errhandler(own, mpi.errors_return);
    const char *stated = getenv("GRAPHBUILDER_TIMEOUT");
    double timeout = stated ? strtod(stated, NULL) : 0;
    job = link_over(own, timeout > 0 ? timeout : DEFAULT_TIMEOUT);
    if (require(call, job, "there is not enough memory")) {
        call_at_exit(leave_job);
    }
}

Link *job_link(Call *call) {
    static atomic_flag is_joining = ATOMIC_FLAG_INIT;
    lock(&is_joining);
    if (!job) {
        join_job(call);
    }
    unlock(&is_joining);
    return job;
}
