// Starts transfers and waits for them, on any transport.
#include "link.h"

#include <stdlib.h>

#include "system.h"

// onnxruntime runs a node on the thread that runs its session, which in our own runtime is the rank's.
static _Thread_local Link *attached;

Link *new_link(const Transport *transport, uintptr_t channel, size_t rank, size_t ranks, double timeout) {
    Link *link = calloc(1, sizeof(Link) + ranks * sizeof link->transfers_started[0]);
    if (link) {
        *link = (Link){
            .transport = transport, .channel = channel, .rank = rank, .ranks = ranks, .timeout = timeout};
    }
    return link;
}

static void drop_shifts(Link *link) {
    while (link->shifts) {
        Shift *shift = link->shifts;
        link->shifts = shift->next;
        release(shift);
    }
}

// Lets this thread run one step over the link, or no more if that is NULL.
EXPORT void attach_link(Link *link, size_t failed_steps) {
    attached = link;
    if (link) {
        drop_shifts(link);
        memset(link->transfers_started, 0, link->ranks * sizeof link->transfers_started[0]);
        link->late_rank = -1;
        link->failed_steps = failed_steps;
        link->is_in_step = false;
    }
}

EXPORT void close_link(Link *link) {
    drop_shifts(link);
    free(link);
}

Link *current_link(Call *call) { return attached ? attached : job_link(call); }

void start_transfers(Call *call, Link *link, Transfer *transfers, size_t count) {
    for (Transfer *each = transfers; each < transfers + count && !call->failure; each++) {
        each->number = link->transfers_started[each->peer][each->is_send]++;
        link->transport->start(call, link, each);
    }
}

// The first transfer that is still under way, or NULL.
static const Transfer *advance_all(Call *call, Link *link, Transfer *transfers, size_t count) {
    const Transfer *pending = NULL;
    for (Transfer *each = transfers; each < transfers + count && !call->failure; each++) {
        if (!each->is_done) {
            link->transport->advance(call, link, each);
        }
        pending = pending || each->is_done ? pending : each;
    }
    return call->failure ? NULL : pending;
}

static size_t progress_of(const Link *link) {
    return link->transport->progress ? link->transport->progress(link) : 0;
}

void finish_transfers(Call *call, Link *link, Transfer *transfers, size_t count) {
    // A rank first spins, then lets others have its core, and then sleeps between its looks.
    const double spinning = 5e-6, yielding = 2e-3;
    double start = seconds(), last_progress = start;
    size_t progress = progress_of(link);
    for (const Transfer *pending; (pending = advance_all(call, link, transfers, count));) {
        double now = seconds();
        if (now - start < spinning) {
            continue;
        }
        now - start < yielding ? yield_core() : nap();
        if (progress != progress_of(link)) {
            progress = progress_of(link);
            last_progress = now;
        } else if (now - last_progress > link->timeout) {
            size_t late = link->transport->holding_up ? link->transport->holding_up(link, pending->peer)
                                                      : pending->peer;
            link->late_rank = (ptrdiff_t)late;
            fail(call, "it waited %g s for rank %zu; if the work is just slow, raise GRAPHBUILDER_TIMEOUT",
                 link->timeout, late);
        }
    }
}

void tell_everyone(Call *call, Link *link, const void *own, size_t bytes, void *everyones) {
    Transfer *transfers = allocate(call, 2 * link->ranks, sizeof(Transfer));
    size_t count = 0;
    for (size_t peer = 0; peer < link->ranks && transfers; peer++) {
        void *theirs = memcpy((char *)everyones + peer * bytes, own, bytes);
        if (peer != link->rank) {
            transfers[count++] = (Transfer){.peer = peer, .data = theirs, .bytes = bytes};
            transfers[count++] =
                (Transfer){.is_send = true, .peer = peer, .data = (void *)own, .bytes = bytes};
        }
    }
    start_transfers(call, link, transfers, count);
    finish_transfers(call, link, transfers, count);
    release(transfers);
}
