#include "tune/compile_queue.h"

#include "base/threads.h"

#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

enum { PROGRESS_PERIOD_NS = 100000000, NANOSECONDS = 1000000000 };

typedef struct {
    Contest *contest;
    int contest_number;
    Candidate *candidate;
} Job;

struct Builders {
    Device *device;
    VEC(Job) jobs;
    atomic_int next_job; // jobs are taken in order, since contests are decided in order
    int *unbuilt;        // for each contest
    int n_built;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
};

static void build_jobs(void *argument, int64_t index, int worker) {
    (void)index, (void)worker;
    Builders *builders = argument;
    for (int next; (next = builders->next_job++) < builders->jobs.count;) {
        const Job *job = &builders->jobs.items[next];
        candidate_build(job->contest, job->candidate, builders->device);
        pthread_mutex_lock(&builders->lock);
        builders->unbuilt[job->contest_number]--;
        builders->n_built++;
        pthread_cond_signal(&builders->changed);
        pthread_mutex_unlock(&builders->lock);
    }
}

static void *builders_main(void *argument) {
    Builders *builders = argument;
    int threads = (int)min_i64(builders->device->threads, builders->jobs.count);
    kiln_status status;
    CATCH(status, parallel_for(threads, threads, build_jobs, builders));
    kiln_status_free(status);
    build_jobs(builders, 0, 0); // whatever is left if the pool could not start
    return NULL;
}

static void builders_stop(void *resource) {
    Builders *builders = resource;
    builders->next_job = builders->jobs.count;
    pthread_join(builders->thread, NULL);
}

Builders *builders_start(Arena *arena, Device *device, Contest *const *contests, int count) {
    Builders *builders = NEW(arena, Builders);
    *builders = (Builders){.device = device, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    builders->unbuilt = NEW_ARRAY(arena, int, count);
    for (int i = 0; i < count; i++) {
        for (int j = 0; j < contests[i]->n_eager; j++) {
            Candidate *candidate = &contests[i]->candidates.items[j];
            if (candidate->tactic->build) {
                VEC_PUSH(arena, &builders->jobs, (Job){contests[i], i, candidate});
                builders->unbuilt[i]++;
            }
        }
    }
    if (builders->jobs.count > 1 && !pthread_create(&builders->thread, NULL, builders_main, builders))
        arena_defer(arena, builders_stop, builders);
    else
        build_jobs(builders, 0, 0);
    return builders;
}

int builders_count(const Builders *builders) { return builders->jobs.count; }

void builders_wait(Builders *builders, int contest, int n_contests) {
    for (bool waiting = true; waiting;) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_nsec += PROGRESS_PERIOD_NS;
        until.tv_sec += until.tv_nsec / NANOSECONDS;
        until.tv_nsec %= NANOSECONDS;
        pthread_mutex_lock(&builders->lock);
        if (builders->unbuilt[contest])
            pthread_cond_timedwait(&builders->changed, &builders->lock, &until);
        waiting = builders->unbuilt[contest] > 0;
        int done = builders->n_built + contest;
        pthread_mutex_unlock(&builders->lock);
        log_progress(builders->device->log, "tuning", done, builders->jobs.count + n_contests);
    }
}
