/* One slice, its handoff barrier and its members' leases (rules: protocol.md). `make model` checks it.
 *
 * Watches may lag or replay old states, and reports may be lost, delayed or repeated.
 * `spin -DBREAK=n -a` removes one rule, and each of the four then yields a counterexample:
 * 1 takes a slice from an owner whose key still exists, 2 ignores a release's epoch,
 * 3 reopens a closed epoch, 4 skips the freshness barrier.
 */
#ifndef BREAK
#define BREAK 0
#endif
#define WRITES 11           /* slice revisions explored */
#define MEMBERS 2
#define NOBODY MEMBERS

mtype = { Pending, Active, Warming, Draining };
typedef Slice { mtype phase = Pending; byte owner = NOBODY; byte target = NOBODY; byte epoch };

Slice history[WRITES + 1];  /* what etcd held at each revision */
byte revision;
#define stored history[revision]

bool leased[MEMBERS] = true;    /* the Member key exists in etcd */
bool in_time[MEMBERS] = true;   /* the member's own deadline has not passed */
bool working[MEMBERS];
bool fresh[MEMBERS] = true;     /* its cache holds every other member's writes */
byte gate[MEMBERS];             /* the epoch it may work under, or 0 */
byte ended[MEMBERS];            /* the highest epoch it has closed */
short released[MEMBERS];        /* bit e: a release of epoch e is on the network, for ever */
byte last_token;

#define store(p, o, t, e) \
    history[revision + 1].phase = p;  history[revision + 1].owner = o; \
    history[revision + 1].target = t; history[revision + 1].epoch = e; revision++
#define room (revision < WRITES)
#define next_epoch (revision + 1)

/* Every branch is one etcd transaction, so any number of replicas behave as this one does. */
active proctype server() {
    byte m;
end: do
    :: atomic { room -> select(m : 0 .. MEMBERS - 1);
        if
        :: stored.phase == Pending && leased[m] -> store(Active, m, NOBODY, next_epoch)
        :: stored.phase == Active && stored.owner != m && leased[m] ->
            store(Warming, stored.owner, m, stored.epoch)
        :: stored.phase == Warming -> store(Active, stored.owner, NOBODY, stored.epoch)
        :: stored.phase == Warming && stored.target == m -> store(Draining, stored.owner, m, stored.epoch)
        :: stored.phase == Active -> store(Draining, stored.owner, NOBODY, stored.epoch)
        :: stored.owner == m && (released[m] & (1 << stored.epoch) || (BREAK == 2 && released[m])) ->
            if
            :: stored.target != NOBODY && leased[stored.target] -> store(Active, stored.target, NOBODY, next_epoch)
            :: else -> store(Pending, NOBODY, NOBODY, stored.epoch)
            fi
        :: stored.owner != m -> leased[m] = false       /* a leaving member that owns nothing is removed */
        :: stored.owner == m && (!leased[m] || BREAK == 1) ->
            if
            :: leased[1 - m] -> store(Active, 1 - m, NOBODY, next_epoch)    /* a failover in one write */
            :: store(Pending, NOBODY, NOBODY, stored.epoch)
            fi
        :: else
        fi; m = 0 }
    od
}

active [MEMBERS] proctype member() {
    byte me = _pid - 1, seen;
end: do
    :: atomic { select(seen : 0 .. revision);           /* any state the slice ever had */
        if
        :: history[seen].owner == me && history[seen].phase != Draining && gate[me] == 0 && !working[me] &&
           (history[seen].epoch > ended[me] || BREAK == 3) ->
            if :: BREAK != 4 -> fresh[me] = true :: else fi;    /* the freshness barrier */
            gate[me] = history[seen].epoch
        :: history[seen].owner == me && history[seen].phase == Draining && history[seen].epoch > ended[me] &&
           gate[me] <= history[seen].epoch ->
            gate[me] = 0; ended[me] = history[seen].epoch
        :: else
        fi; seen = 0 }
    :: atomic { gate[me] -> ended[me] = gate[me]; gate[me] = 0 }    /* it shuts down unasked */
    :: atomic { ended[me] && gate[me] == 0 && !working[me] -> released[me] = released[me] | (1 << ended[me]) }
    :: atomic { gate[me] && in_time[me] && !working[me] ->
        assert(!working[1 - me]);                       /* never two at once */
        assert(gate[me] >= last_token);                 /* tokens never go back */
        assert(fresh[me]);                              /* the predecessor's writes are visible */
        last_token = gate[me]; working[me] = true }
    :: atomic { working[me] -> fresh[1 - me] = false; working[me] = false }
    :: fresh[me] = true                                 /* its informer catches up */
    :: atomic { !working[me] -> in_time[me] = false }   /* work stops before the deadline */
    :: atomic { leased[me] -> in_time[me] = true }      /* a renewal succeeds */
    :: atomic { !in_time[me] -> leased[me] = false }    /* etcd expires the lease after it */
    od
}
