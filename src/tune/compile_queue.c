#include "tune/compile_queue.h"

#include "base/threads.h"

#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

enum { PROGRESS_PERIOD_NS = 100000000, NANOSECONDS = 1000000000 };

typedef struct {
    TuningJob *job;
    int job_number;
    Candidate *candidate;
} CompileTask;

struct CompileQueue {
    Device *device;
    VEC(CompileTask) tasks;
    atomic_int next_task; // tasks are taken in order, since jobs are decided in order
    int *unbuilt;         // for each tuning job
    int n_built;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
};

static void run_tasks(void *argument, int64_t index, int worker) {
    (void)index, (void)worker;
    CompileQueue *queue = argument;
    for (int next; (next = queue->next_task++) < queue->tasks.count;) {
        const CompileTask *task = &queue->tasks.items[next];
        candidate_build(task->job, task->candidate, queue->device);
        pthread_mutex_lock(&queue->lock);
        queue->unbuilt[task->job_number]--;
        queue->n_built++;
        pthread_cond_signal(&queue->changed);
        pthread_mutex_unlock(&queue->lock);
    }
}

static void *compile_queue_main(void *argument) {
    CompileQueue *queue = argument;
    int threads = (int)min_i64(queue->device->threads, queue->tasks.count);
    kiln_status status;
    CATCH(status, parallel_for(threads, threads, run_tasks, queue));
    kiln_status_free(status);
    run_tasks(queue, 0, 0); // whatever is left if the pool could not start
    return NULL;
}

static void compile_queue_stop(void *resource) {
    CompileQueue *queue = resource;
    queue->next_task = queue->tasks.count;
    pthread_join(queue->thread, NULL);
}

CompileQueue *compile_queue_start(Arena *arena, Device *device, TuningJob *const *jobs, int count) {
    CompileQueue *queue = NEW(arena, CompileQueue);
    *queue = (CompileQueue){.device = device, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    queue->unbuilt = NEW_ARRAY(arena, int, count);
    for (int i = 0; i < count; i++) {
        for (int j = 0; j < jobs[i]->n_eager; j++) {
            Candidate *candidate = &jobs[i]->candidates.items[j];
            if (candidate->tactic->build) {
                VEC_PUSH(arena, &queue->tasks, (CompileTask){jobs[i], i, candidate});
                queue->unbuilt[i]++;
            }
        }
    }
    if (queue->tasks.count > 1 && !pthread_create(&queue->thread, NULL, compile_queue_main, queue))
        arena_defer(arena, compile_queue_stop, queue);
    else
        run_tasks(queue, 0, 0);
    return queue;
}

int compile_queue_count(const CompileQueue *queue) { return queue->tasks.count; }

void compile_queue_wait(CompileQueue *queue, int job, int n_jobs) {
    for (bool waiting = true; waiting;) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_nsec += PROGRESS_PERIOD_NS;
        until.tv_sec += until.tv_nsec / NANOSECONDS;
        until.tv_nsec %= NANOSECONDS;
        pthread_mutex_lock(&queue->lock);
        if (queue->unbuilt[job])
            pthread_cond_timedwait(&queue->changed, &queue->lock, &until);
        waiting = queue->unbuilt[job] > 0;
        int done = queue->n_built + job;
        pthread_mutex_unlock(&queue->lock);
        log_progress(queue->device->log, "tuning", done, queue->tasks.count + n_jobs);
    }
}
