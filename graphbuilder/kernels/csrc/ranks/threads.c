// The transport between ranks that are threads of one process. A sender leaves a copy, and so never waits.
#include <stdlib.h>

#include "link.h"
#include "system.h"

typedef struct Message {
    struct Message *next;
    size_t sender, failed_steps, bytes;
    unsigned number;
    uint8_t data[];
} Message;

typedef struct {
    atomic_flag is_in_use;
    _Atomic(Message *) newest;
    // One more than the rank that its owner waits for, or 0.
    atomic_size_t awaited;
    // Keeps inboxes from sharing a cache line.
    uint8_t padding[CACHE_LINE];
} Inbox;

typedef struct {
    size_t ranks;
    // The world's count, which rises when a rank fails.
    const atomic_size_t *failed_steps;
    atomic_size_t messages_sent;
    Inbox inboxes[];
} PostOffice;

static PostOffice *office_of(const Link *link) { return (PostOffice *)link->channel; } // NOLINT(*-int-to-ptr)

static void start(Call *call, Link *link, Transfer *transfer) {
    Message *message = transfer->is_send ? allocate(call, 1, sizeof(Message) + transfer->bytes) : NULL;
    if (!message) {
        return;
    }
    *message = (Message){NULL, link->rank, link->failed_steps, transfer->bytes, transfer->number};
    if (transfer->bytes) {
        memcpy(message->data, transfer->data, transfer->bytes);
    }
    Inbox *inbox = &office_of(link)->inboxes[transfer->peer];
    lock(&inbox->is_in_use);
    message->next = inbox->newest;
    inbox->newest = message;
    unlock(&inbox->is_in_use);
    office_of(link)->messages_sent++;
    transfer->is_done = true;
}

// Takes the transfer's message out of the inbox if it has come, and drops those of failed steps on the way.
static Message *collect(Inbox *inbox, const Link *link, const Transfer *transfer) {
    Message head, *found = NULL;
    lock(&inbox->is_in_use);
    head.next = inbox->newest;
    for (Message *before = &head, *message; (message = before->next);) {
        if (message->failed_steps < link->failed_steps) {
            before->next = message->next;
            release(message);
        } else if (message->sender == transfer->peer && message->number == transfer->number) {
            before->next = message->next;
            found = message;
        } else {
            before = message;
        }
    }
    inbox->newest = head.next;
    unlock(&inbox->is_in_use);
    return found;
}

static void advance(Call *call, Link *link, Transfer *transfer) {
    Inbox *inbox = &office_of(link)->inboxes[link->rank];
    Message *message = inbox->newest ? collect(inbox, link, transfer) : NULL;
    size_t awaited = message ? 0 : transfer->peer + 1;
    if (inbox->awaited != awaited) {
        inbox->awaited = awaited;
    }
    if (!message) {
        require(call, *office_of(link)->failed_steps == link->failed_steps, "another rank has failed");
        return;
    }
    if (require(call, message->bytes == transfer->bytes, "the ranks' tensors differ in size") &&
        message->bytes) {
        memcpy(transfer->data, message->data, message->bytes);
    }
    transfer->is_done = true;
    release(message);
}

static size_t progress(const Link *link) { return office_of(link)->messages_sent; }

static size_t holding_up(const Link *link, size_t peer) {
    for (size_t steps = 0; steps < link->ranks; steps++) {
        size_t awaited = office_of(link)->inboxes[peer].awaited;
        if (!awaited || awaited - 1 == link->rank) {
            break;
        }
        peer = awaited - 1;
    }
    return peer;
}

// NULL without memory. `failed_steps` must outlive it.
EXPORT PostOffice *open_post_office(size_t ranks, const atomic_size_t *failed_steps) {
    PostOffice *office = calloc(1, sizeof(PostOffice) + ranks * sizeof(Inbox));
    if (office) {
        office->ranks = ranks;
        office->failed_steps = failed_steps;
    }
    return office;
}

EXPORT void close_post_office(PostOffice *office) {
    for (size_t rank = 0; rank < office->ranks; rank++) {
        for (Message *message = office->inboxes[rank].newest, *next; message; message = next) {
            next = message->next;
            release(message);
        }
    }
    free(office);
}

EXPORT Link *open_thread_link(PostOffice *office, size_t rank, double timeout) {
    static const Transport transport = {start, advance, progress, holding_up};
    return new_link(&transport, (uintptr_t)office, rank, office->ranks, timeout);
}
