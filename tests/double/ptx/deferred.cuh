// Asynchronous work is done as late as the hardware may do it, when it is waited for, so that a missing wait shows.
#pragma once

// One thread's unfinished work of one kind, in groups. All zeros is empty.
template <typename Work> struct Deferred {
    struct Link {
        Work work;
        u32 group;
        Link *next;
    };
    Link *first, *last, *spare;
    u32 groups;

    void add(const Work &work) {
        Link *link = spare ? spare : (Link *)emulator_allocate(sizeof(Link));
        spare = link->next;
        *link = {work, groups, nullptr};
        (first ? last->next : first) = link;
        last = link;
    }
    void commit() { groups++; }
    void finish_all_but(u32 pending) {
        while (first && first->group + pending < groups) {
            Link *link = first;
            link->work.run();
            first = link->next;
            link->next = spare;
            spare = link;
        }
    }
};

enum DeferredKind { DEFERRED_COPIES, DEFERRED_PRODUCTS };

template <typename Work> inline Deferred<Work> &deferred(DeferredKind kind) {
    return ((Deferred<Work> *)emulated->thread_state)[kind];
}

inline void require_aligned(const char *what, u64 address, u32 alignment) {
    if (address % alignment)
        emulator_fail("%s %#llx is not a multiple of %u", what, address, alignment);
}
