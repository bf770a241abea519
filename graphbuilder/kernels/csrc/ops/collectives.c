// The collective ops, which docs/format.md specifies.
//
// Each takes (x, earlier, more) and gives (y, done). `earlier` is the `done` of the one before, and is not
// read: it makes every rank run them in one order.
#include "ranks/link.h"

enum { X, EARLIER, MORE };
enum { Y, DONE, MEMBER };
// Past this, an all-reduce takes two rounds, in which each member adds up only a share.
enum { MOST_REPEATED_BYTES = 1 << 16 };

typedef struct {
    // A Send and a Recv have a `peer` in place of a group.
    Integers group, send_sizes, receive_sizes;
    size_t peer;
    // The number that a ShiftStart and its ShiftWait have in common.
    size_t shift;
    char label[LABEL_BYTES];
} Attributes;

// One run of a collective. This rank is member number `me` of the group.
typedef struct {
    Call *call;
    const Attributes *attributes;
    Link *link;
    Tensor x;
    const int64_t *group;
    size_t bytes, members, me;
    Transfer *transfers;
    size_t transfer_count;
} Collective;

static void read_attributes(const OrtKernelInfo *node, void *given) {
    Attributes *attributes = given;
    *attributes = (Attributes){.group = integers_attribute(node, "group"),
                               .send_sizes = integers_attribute(node, "send_sizes"),
                               .receive_sizes = integers_attribute(node, "receive_sizes"),
                               .peer = size_attribute(node, "peer"),
                               .shift = size_attribute(node, "shift")};
    text_attribute(node, "label", attributes->label, LABEL_BYTES);
}

static void release_attributes(void *given) {
    Attributes *attributes = given;
    release(attributes->group.values);
    release(attributes->send_sizes.values);
    release(attributes->receive_sizes.values);
}

static Transfer transfer_with(const Collective *collective, size_t member, bool is_send, void *data,
                              size_t bytes) {
    size_t peer = (size_t)collective->group[member % collective->members];
    return (Transfer){.is_send = is_send, .peer = peer, .data = data, .bytes = bytes};
}

// Plans to send a part to a member, and to receive one from it. This rank's own part is copied.
static void trade(Collective *collective, size_t member, void *leaving, size_t leaving_bytes, void *arriving,
                  size_t arriving_bytes) {
    if (member != collective->me) {
        Transfer *next = collective->transfers + collective->transfer_count;
        next[0] = transfer_with(collective, member, false, arriving, arriving_bytes);
        next[1] = transfer_with(collective, member, true, leaving, leaving_bytes);
        collective->transfer_count += 2;
    } else if (require(collective->call, leaving_bytes == arriving_bytes, "the sizes do not fit together") &&
               leaving_bytes && leaving != arriving) {
        memcpy(arriving, leaving, leaving_bytes);
    }
}

static void carry_out(Collective *collective) {
    start_transfers(collective->call, collective->link, collective->transfers, collective->transfer_count);
    finish_transfers(collective->call, collective->link, collective->transfers, collective->transfer_count);
    collective->transfer_count = 0;
}

// In the members' order, so that every rank gets the same bits.
static void add_up(const float *parts, size_t members, size_t count, float *restrict sums) {
    for (size_t i = 0; i < count; i++) {
        sums[i] = parts[i];
    }
    for (size_t member = 1; member < members; member++) {
        for (size_t i = 0; i < count; i++) {
            sums[i] += parts[member * count + i];
        }
    }
}

typedef struct {
    size_t first, count;
} Share;

static bool is_shared_out(const Collective *collective) {
    return (collective->members - 1) * collective->bytes > MOST_REPEATED_BYTES;
}

// The numbers that a member adds up.
static Share share_of(const Collective *collective, size_t member) {
    size_t count = collective->x.count, first = count * member / collective->members;
    return is_shared_out(collective) ? (Share){first, count * (member + 1) / collective->members - first}
                                     : (Share){0, count};
}

static void all_reduce(Collective *collective) {
    Call *call = collective->call;
    size_t members = collective->members;
    Share own = share_of(collective, collective->me);
    float *x = collective->x.data, *y = output(call, Y, &collective->x);
    float *parts = allocate(call, members, own.count * sizeof(float));
    for (size_t member = 0; member < members && !call->failure; member++) {
        Share theirs = share_of(collective, member);
        trade(collective, member, x + theirs.first, theirs.count * sizeof(float), parts + member * own.count,
              own.count * sizeof(float));
    }
    carry_out(collective);
    if (!call->failure) {
        add_up(parts, members, own.count, y + own.first);
    }
    for (size_t member = 0; member < members && is_shared_out(collective) && !call->failure; member++) {
        Share theirs = share_of(collective, member);
        trade(collective, member, y + own.first, own.count * sizeof(float), y + theirs.first,
              theirs.count * sizeof(float));
    }
    carry_out(collective);
    release(parts);
    // As Collective.bytes_sent counts it.
    collective->link->bytes_sent += 2 * (members - 1) * collective->bytes / members;
}

static void all_gather(Collective *collective) {
    const Tensor *x = &collective->x;
    if (!require(collective->call, x->rank < MAX_RANK, "x has too many axes")) {
        return;
    }
    Tensor shape = {.rank = x->rank + 1, .dims = {collective->members}};
    memcpy(shape.dims + 1, x->dims, x->rank * sizeof(size_t));
    char *y = output(collective->call, Y, &shape);
    for (size_t member = 0; member < collective->members && !collective->call->failure; member++) {
        trade(collective, member, x->data, collective->bytes, y + member * collective->bytes,
              collective->bytes);
    }
    carry_out(collective);
    collective->link->bytes_sent += (collective->members - 1) * collective->bytes;
}

// SIZE_MAX unless there is a size for each member.
static size_t total_of(Integers sizes, size_t members) {
    size_t total = 0;
    for (size_t i = 0; i < sizes.count; i++) {
        if (sizes.values[i] < 0 || sizes.values[i] > INT32_MAX) {
            return SIZE_MAX;
        }
        total += (size_t)sizes.values[i];
    }
    return sizes.count == members ? total : SIZE_MAX;
}

static void all_to_all(Collective *collective) {
    Integers sent = collective->attributes->send_sizes, received = collective->attributes->receive_sizes;
    Tensor shape = collective->x;
    shape.dims[0] = total_of(received, collective->members);
    if (!require(collective->call,
                 shape.rank > 0 && shape.dims[0] != SIZE_MAX &&
                     collective->x.dims[0] == total_of(sent, collective->members),
                 "the sizes do not fit the first axis and the group")) {
        return;
    }
    size_t row_bytes = element_bytes(shape.type);
    for (size_t axis = 1; axis < shape.rank; axis++) {
        row_bytes *= shape.dims[axis];
    }
    char *x = collective->x.data, *y = output(collective->call, Y, &shape);
    for (size_t member = 0; member < collective->members && !collective->call->failure; member++) {
        size_t leaving = (size_t)sent.values[member] * row_bytes,
               arriving = (size_t)received.values[member] * row_bytes;
        trade(collective, member, x, leaving, y, arriving);
        x += leaving;
        y += arriving;
        collective->link->bytes_sent += member == collective->me ? 0 : leaving;
    }
    carry_out(collective);
}

static void output_nothing(Call *call) { output(call, Y, &(Tensor){.rank = 1}); }

static void send_to_peer(Collective *collective) {
    output_nothing(collective->call);
    collective->transfers[collective->transfer_count++] =
        transfer_with(collective, collective->me + 1, true, collective->x.data, collective->bytes);
    carry_out(collective);
    collective->link->bytes_sent += collective->bytes;
}

// x gives only its type, and `more` is the shape.
static void receive_from_peer(Collective *collective) {
    Tensor dims = input(collective->call, MORE), shape = {.rank = dims.count};
    if (!require(collective->call, dims.count <= MAX_RANK, "the shape has too many axes")) {
        return;
    }
    size_t bytes = element_bytes(collective->x.type);
    for (size_t axis = 0; axis < dims.count; axis++) {
        bytes *= shape.dims[axis] = (size_t)((const int64_t *)dims.data)[axis];
    }
    void *y = output(collective->call, Y, &shape);
    collective->transfers[collective->transfer_count++] =
        transfer_with(collective, collective->me + 1, false, y, bytes);
    carry_out(collective);
}

// In a ring, `more` is the turn. The op then also says whose x this is, and the last turn's goes nowhere.
static void start_shift(Collective *collective) {
    Call *call = collective->call;
    size_t bytes = collective->bytes, members = collective->members;
    Tensor given = input(call, MORE);
    output_nothing(call);
    if (given.count == 1) {
        size_t turn = (size_t)*(const int64_t *)given.data % members;
        int64_t *member = output(call, MEMBER, &(Tensor){.rank = 1, .dims = {1}});
        if (member) {
            *member = (int64_t)((collective->me + members - turn) % members);
        }
        if (turn == members - 1) {
            return;
        }
    }
    // onnxruntime may free x before it has left.
    Shift *shift = allocate(call, 1, sizeof(Shift) + 2 * bytes);
    if (!shift) {
        return;
    }
    *shift =
        (Shift){collective->link->shifts,
                collective->attributes->shift,
                {transfer_with(collective, collective->me + members - 1, false, shift->data + bytes, bytes),
                 transfer_with(collective, collective->me + 1, true, shift->data, bytes)}};
    if (bytes) {
        memcpy(shift->data, collective->x.data, bytes);
    }
    collective->link->shifts = shift;
    collective->link->bytes_sent += bytes;
    start_transfers(call, collective->link, shift->transfers, 2);
}

// x is what was sent, and the result if nothing was. `more` only holds the op back.
static void wait_for_shift(Collective *collective) {
    Call *call = collective->call;
    Shift **place = &collective->link->shifts;
    while (*place && (*place)->number != collective->attributes->shift) {
        place = &(*place)->next;
    }
    Shift *shift = *place;
    void *y = output(call, Y, &collective->x);
    if (shift && require(call, shift->transfers[0].bytes == collective->bytes, "x is not what was sent")) {
        finish_transfers(call, collective->link, shift->transfers, 2);
    }
    if (call->failure) {
        return;
    }
    if (collective->bytes) {
        memcpy(y, shift ? shift->transfers[0].data : collective->x.data, collective->bytes);
    }
    if (shift) {
        *place = shift->next;
        release(shift);
    }
}

static void run_collective(Call *call, void (*work)(Collective *collective)) {
    const Attributes *attributes = call->attributes;
    Link *link = current_link(call);
    if (!link) {
        return;
    }
    memcpy(link->label, attributes->label, LABEL_BYTES);
    int64_t pair[] = {(int64_t)link->rank, (int64_t)attributes->peer};
    Integers group = attributes->group.count ? attributes->group : (Integers){pair, 2};
    size_t members = group.count;
    Collective collective = {call,         attributes,         link,         input(call, X),
                             group.values, .members = members, .me = members};
    collective.bytes = collective.x.count * element_bytes(collective.x.type);
    for (size_t member = 0; member < members; member++) {
        require(call, (size_t)group.values[member] < link->ranks, "the group has a rank that the job lacks");
        collective.me = (size_t)group.values[member] == link->rank ? member : collective.me;
    }
    collective.transfers = allocate(call, 2 * members, sizeof(Transfer));
    int64_t *done = output(call, DONE, &(Tensor){.rank = 1, .dims = {1}});
    if (require(call, collective.me < members, "this rank is not in the group") &&
        require(call, element_bytes(collective.x.type), "x has a type that cannot be sent")) {
        *done = 0;
        work(&collective);
    }
    end_job_on_failure(call, link);
    release(collective.transfers);
}

#define COLLECTIVE(op, op_name, type, work) \
    static void run_##work(Call *call) { run_collective(call, work); } \
    const Op op = {.name = (op_name), \
                   .input_count = 3, \
                   .inputs = {(type), INT64, INT64}, \
                   .output_count = 3, \
                   .outputs = {(type), INT64, INT64}, \
                   .attribute_bytes = sizeof(Attributes), \
                   .read_attributes = read_attributes, \
                   .release_attributes = release_attributes, \
                   .run = run_##work}

COLLECTIVE(all_reduce_op, "AllReduce", FLOAT32, all_reduce);
COLLECTIVE(all_gather_op, "AllGather", ANY_TYPE, all_gather);
COLLECTIVE(all_to_all_op, "AllToAll", ANY_TYPE, all_to_all);
COLLECTIVE(send_op, "Send", ANY_TYPE, send_to_peer);
COLLECTIVE(receive_op, "Recv", ANY_TYPE, receive_from_peer);
COLLECTIVE(shift_start_op, "ShiftStart", ANY_TYPE, start_shift);
COLLECTIVE(shift_wait_op, "ShiftWait", ANY_TYPE, wait_for_shift);
