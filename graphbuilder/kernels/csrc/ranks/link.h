// One rank's link to the others. Every collective is made of transfers between two ranks.
#pragma once

#include <stdatomic.h>

#include "op.h"

enum { LABEL_BYTES = 128 };

typedef struct {
    bool is_send;
    size_t peer;
    void *data;
    size_t bytes;
    // Both ends number the transfers between them alike.
    unsigned number;
    bool is_done;
    // For the transport's own use.
    size_t bytes_moved;
    uintptr_t request;
} Transfer;

typedef struct Link Link;

// Neither function blocks. A transfer whose ends differ in size fails the call.
typedef struct {
    void (*start)(Call *call, Link *link, Transfer *transfer);
    void (*advance)(Call *call, Link *link, Transfer *transfer);
    // Optional: a count that grows while any rank gets on, and the rank that holds up the one waited for.
    size_t (*progress)(const Link *link);
    size_t (*holding_up)(const Link *link, size_t peer);
} Transport;

// A tensor on its way around a ring. `data` has what leaves, and then what arrives.
typedef struct Shift {
    struct Shift *next;
    size_t number;
    Transfer transfers[2];
    uint8_t data[];
} Shift;

struct Link {
    // links.py reads these three. `late_rank` has missed the timeout in the collective `label`, or is -1.
    size_t bytes_sent;
    ptrdiff_t late_rank;
    char label[LABEL_BYTES];

    const Transport *transport;
    // The transport's own: a communicator, or a post office.
    uintptr_t channel;
    size_t rank, ranks;
    double timeout;
    // How many steps of the job have failed. A transport drops what is left of those.
    size_t failed_steps;
    bool is_in_step;
    Shift *shifts;
    // [rank, is_send]
    unsigned transfers_started[][2];
};

// NULL without memory.
Link *new_link(const Transport *transport, uintptr_t channel, size_t rank, size_t ranks, double timeout);

// The link that this thread has attached, or else that of the MPI job. It is NULL if the call has failed.
Link *current_link(Call *call);

void start_transfers(Call *call, Link *link, Transfer *transfers, size_t count);
void finish_transfers(Call *call, Link *link, Transfer *transfers, size_t count);

// Gives every rank's `own` bytes to every rank. `everyones` has room for them all, in rank order.
void tell_everyone(Call *call, Link *link, const void *own, size_t bytes, void *everyones);

// The link of the process's MPI job, which is joined on first use. It is NULL if the call has failed.
Link *job_link(Call *call);
// Ends that job, if the call has failed on its link. The other ranks would wait for this one.
void end_job_on_failure(const Call *call, const Link *link);
// Tells the other ranks that this one leaves, and waits until they all do.
void say_goodbye(Call *call, Link *link);
