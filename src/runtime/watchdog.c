#include "runtime/watchdog.h"

#include "base/error.h"
#include "base/log.h"

#include <pthread.h>
#include <time.h>
#include <unistd.h>

static const double LONGEST_SLEEP = 3600;

struct Watchdog {
    uint32_t *flag;
    uint32_t value;
    pid_t process; // that has the thread; 0 before it starts. A fork leaves the thread behind.
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    double deadline; // on clock_seconds; infinite when disarmed
    double wakes_at;
    bool ending;
};

static void *watch(void *argument) {
    Watchdog *watchdog = argument;
    pthread_mutex_lock(&watchdog->lock);
    while (!watchdog->ending) {
        double now = clock_seconds();
        if (now >= watchdog->deadline) {
            __atomic_store_n(watchdog->flag, watchdog->value, __ATOMIC_RELAXED);
            watchdog->deadline = INFINITY;
        }
        watchdog->wakes_at = fmin(watchdog->deadline, now + LONGEST_SLEEP);
        double whole = floor(watchdog->wakes_at);
        struct timespec until = {(time_t)whole, (long)((watchdog->wakes_at - whole) * 1e9)};
        pthread_cond_timedwait(&watchdog->changed, &watchdog->lock, &until);
    }
    pthread_mutex_unlock(&watchdog->lock);
    return NULL;
}

static void start(Watchdog *watchdog) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&watchdog->changed, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&watchdog->lock, NULL);
    watchdog->deadline = INFINITY;
    int error = pthread_create(&watchdog->thread, NULL, watch, watchdog);
    if (error)
        fail(KILN_OUT_OF_MEMORY, "cannot start the thread that keeps the time limit: %s", strerror(error));
    watchdog->process = getpid();
}

static void stop(void *resource) {
    Watchdog *watchdog = resource;
    if (watchdog->process != getpid())
        return;
    pthread_mutex_lock(&watchdog->lock);
    watchdog->ending = true;
    pthread_cond_signal(&watchdog->changed);
    pthread_mutex_unlock(&watchdog->lock);
    pthread_join(watchdog->thread, NULL);
    pthread_cond_destroy(&watchdog->changed);
    pthread_mutex_destroy(&watchdog->lock);
}

Watchdog *watchdog_create(Arena *arena, uint32_t *flag, uint32_t value) {
    Watchdog *watchdog = NEW(arena, Watchdog);
    watchdog->flag = flag;
    watchdog->value = value;
    arena_defer(arena, stop, watchdog);
    return watchdog;
}

static void set_deadline(Watchdog *watchdog, double deadline) {
    pthread_mutex_lock(&watchdog->lock);
    watchdog->deadline = deadline;
    // In a stream of short runs the thread is already due to wake earlier, and then looks again.
    if (deadline < watchdog->wakes_at)
        pthread_cond_signal(&watchdog->changed);
    pthread_mutex_unlock(&watchdog->lock);
}

void watchdog_arm(Watchdog *watchdog, double seconds) {
    if (watchdog->process != getpid())
        start(watchdog);
    set_deadline(watchdog, clock_seconds() + seconds);
}

void watchdog_disarm(Watchdog *watchdog) {
    if (watchdog->process)
        set_deadline(watchdog, INFINITY);
}
