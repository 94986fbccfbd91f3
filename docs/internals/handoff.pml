/* A model of one slice, its handoffs and its members' leases. protocol.md has the rules, and `make model` checks them.
 *
 * Watches may lag or replay old states, and reports may be lost, delayed or repeated.
 * `spin -DBREAK=n -a` removes one rule, and each of these variants has a counterexample:
 * 1 takes a slice from an owner whose key still exists, 2 ignores a release's epoch,
 * 3 reopens a closed epoch, 4 skips the freshness barrier,
 * 5 cancels work for a deferrable drain, 6 evicts an owner for a deferrable drain,
 * 7 reopens a closed epoch only when its move is called off, 8 withholds a slice from a live owner,
 * 9 starts a trial without a new epoch.
 */
#ifndef BREAK
#define BREAK 0
#endif
/* How many writes to the slice are explored. */
#define WRITES 11
#define MEMBERS 2
#define NOBODY MEMBERS

/* Deferrable is Draining with status.deferrable. Withheld is Pending with a crash loop record that says Suspected or
 * HeldBack, and Testing is Active with one that says Testing. */
mtype = { Pending, Active, Warming, Draining, Deferrable, Withheld, Testing };
typedef Slice { mtype phase = Pending; byte owner = NOBODY; byte target = NOBODY; byte epoch };

/* The slice as etcd stored it at each revision. */
Slice history[WRITES + 1];
byte revision;
#define stored history[revision]

/* The Member's key exists in etcd. */
bool registered[MEMBERS] = true;
/* The member's deadline has not passed. */
bool before_deadline[MEMBERS] = true;
bool working[MEMBERS];
/* The member's cache holds the other member's writes. */
bool fresh[MEMBERS] = true;
/* The epoch in which the member may work, or 0. */
byte open_epoch[MEMBERS];
/* The highest epoch that the member has closed. */
byte closed_epoch[MEMBERS];
/* Bit e is set once a release of epoch e was sent. It can arrive at any later time. */
short released[MEMBERS];
byte last_token, last_worker;
/* Bit e is set once epoch e has been Draining. Only then may its work be cancelled, or its owner be evicted. */
short must_release;

#define store(p, o, t, e) \
    history[revision + 1].phase = p;  history[revision + 1].owner = o; \
    history[revision + 1].target = t; history[revision + 1].epoch = e; revision++
#define drain(t) must_release = must_release | (1 << stored.epoch); store(Draining, stored.owner, t, stored.epoch)
#define can_write (revision < WRITES)
#define is_called_off(r) (history[r].phase == Active && history[r - 1].phase == Deferrable && history[r - 1].epoch == history[r].epoch)
#define next_epoch (revision + 1)

/* Every branch is one etcd transaction, so any number of replicas behave as this one does. */
active proctype server() {
    byte m;
end: do
    :: atomic { can_write -> select(m : 0 .. MEMBERS - 1);
        if
        :: stored.phase == Pending && registered[m] -> store(Active, m, NOBODY, next_epoch)
        :: stored.phase == Active && stored.owner != m && registered[m] ->
            store(Warming, stored.owner, m, stored.epoch)
        :: stored.phase == Warming -> store(Active, stored.owner, NOBODY, stored.epoch)
        :: stored.phase == Warming && stored.target == m -> drain(m)
        :: stored.phase == Active -> drain(NOBODY)
        :: stored.phase == Warming && stored.target == m -> store(Deferrable, stored.owner, m, stored.epoch)
        /* The move is called off. */
        :: stored.phase == Deferrable -> store(Active, stored.owner, NOBODY, stored.epoch)
        /* The owner has to leave. */
        :: stored.phase == Deferrable -> drain(stored.target)
        /* The owner is evicted. That only refuses its heartbeats, which may fail at any time in this model. */
        :: stored.phase == Draining || (BREAK == 6 && stored.phase == Deferrable) -> assert(must_release & (1 << stored.epoch))
        :: stored.owner == m && (!registered[m] || BREAK == 8) -> store(Withheld, NOBODY, NOBODY, stored.epoch)
        :: stored.phase == Withheld && registered[m] -> store(Testing, m, NOBODY, (BREAK == 9 -> stored.epoch : next_epoch))
        /* The record is cleared. */
        :: stored.phase == Withheld -> store(Pending, NOBODY, NOBODY, stored.epoch)
        :: stored.phase == Testing -> store(Active, stored.owner, NOBODY, stored.epoch)
        :: stored.phase == Testing -> drain(NOBODY)
        :: stored.owner == m && (released[m] & (1 << stored.epoch) || (BREAK == 2 && released[m])) ->
            if
            :: stored.phase == Testing -> store(Withheld, NOBODY, NOBODY, stored.epoch)
            :: stored.target != NOBODY && registered[stored.target] -> store(Active, stored.target, NOBODY, next_epoch)
            :: else -> store(Pending, NOBODY, NOBODY, stored.epoch)
            fi
        /* A leaving member that owns nothing is removed. */
        :: stored.owner != m -> registered[m] = false
        :: stored.owner == m && (!registered[m] || BREAK == 1) ->
            if
            /* A failover takes one write. */
            :: registered[1 - m] -> store(Active, 1 - m, NOBODY, next_epoch)
            :: store(Pending, NOBODY, NOBODY, stored.epoch)
            fi
        :: else
        fi; m = 0 }
    od
}

active [MEMBERS] proctype member() {
    byte me = _pid - 1, seen;
end: do
    /* The watch shows any state that the slice ever had. */
    :: atomic { select(seen : 0 .. revision);
        if
        :: history[seen].owner == me && history[seen].phase != Draining && open_epoch[me] == 0 && !working[me] &&
           (history[seen].epoch > closed_epoch[me] || BREAK == 3 || (BREAK == 7 && is_called_off(seen))) ->
            /* The member passes the freshness barrier. */
            if :: BREAK != 4 -> fresh[me] = true :: else fi;
            open_epoch[me] = history[seen].epoch
        /* A deferrable drain closes the slice only while no work runs. */
        :: history[seen].owner == me && history[seen].epoch > closed_epoch[me] && open_epoch[me] <= history[seen].epoch &&
           (history[seen].phase == Draining || (history[seen].phase == Deferrable && (!working[me] || BREAK == 5))) ->
            /* Balancing never cancels work. */
            assert(!working[me] || must_release & (1 << history[seen].epoch));
            open_epoch[me] = 0; closed_epoch[me] = history[seen].epoch
        :: else
        fi; seen = 0 }
    /* The member starts to shut down. */
    :: atomic { open_epoch[me] -> closed_epoch[me] = open_epoch[me]; open_epoch[me] = 0 }
    :: atomic { closed_epoch[me] && open_epoch[me] == 0 && !working[me] -> released[me] = released[me] | (1 << closed_epoch[me]) }
    :: atomic { open_epoch[me] && before_deadline[me] && !working[me] ->
        /* Two members never work at once. */
        assert(!working[1 - me]);
        /* Fencing tokens never decrease, and no two members share one. */
        assert(open_epoch[me] > last_token || (open_epoch[me] == last_token && last_worker == me));
        /* The previous owner's writes are visible. */
        assert(fresh[me]);
        last_token = open_epoch[me]; last_worker = me; working[me] = true }
    :: atomic { working[me] -> fresh[1 - me] = false; working[me] = false }
    /* The member's informer catches up. */
    :: fresh[me] = true
    /* The deadline passes only after work has stopped. */
    :: atomic { !working[me] -> before_deadline[me] = false }
    /* A heartbeat succeeds. */
    :: atomic { registered[me] -> before_deadline[me] = true }
    /* etcd expires the lease only after the deadline. */
    :: atomic { !before_deadline[me] -> registered[me] = false }
    od
}
