// A worker's standard input is a socket. Each message on it is a size and then records (base/record.h).
//
//     To the worker                    Its answer
//     Which NVRTC, and its path        Who it is: the digest of Kiln's sources, and that NVRTC's version
//     A job, any number of times       KILN_OK and the code, or a failure's code and message
//
// It ends when the socket does, so it cannot outlive the process that started it by more than one job.
#include "cuda/codegen/compile_workers.h"

#include "base/embedded.h"
#include "base/record.h"
#include "base/threads.h"
#include "cuda/driver/gpu.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

// ---- Messages ----

static bool send_all(int socket, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        const ssize_t count = send(socket, (const char *)data + done, size - done, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR)
            return false;
        done += (size_t)max_i64(count, 0);
    }
    return true;
}

static bool receive_all(int socket, void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        const ssize_t count = recv(socket, (char *)data + done, size - done, 0);
        if (count == 0 || (count < 0 && errno != EINTR))
            return false;
        done += (size_t)max_i64(count, 0);
    }
    return true;
}

static bool send_message(int socket, const Text *message) {
    return send_all(socket, &message->size, sizeof message->size) && send_all(socket, message->data, message->size);
}

// The data is NULL if the other side has gone.
static Bytes receive_message(int socket, Arena *arena) {
    size_t size;
    if (!receive_all(socket, &size, sizeof size))
        return (Bytes){0};
    void *data = arena_alloc_raw(arena, size);
    return receive_all(socket, data, size) ? (Bytes){data, size} : (Bytes){0};
}

static void put_strings(Text *out, const NvrtcStrings *strings) {
    record_put_word(out, (uint64_t)strings->count);
    for (int i = 0; i < strings->count; i++)
        record_put_string(out, strings->items[i]);
}

static NvrtcStrings read_strings(Arena *arena, Bytes *in) {
    NvrtcStrings strings = {0};
    for (uint64_t count = record_word(in); count > 0; count--)
        VEC_PUSH(arena, &strings, record_string(in));
    return strings;
}

// Either library may have been replaced on disk since this process loaded it.
static Text identity(Arena *arena, const Nvrtc *compiler) {
    int major = 0, minor = 0;
    (void)compiler->calls.nvrtcVersion(&major, &minor);
    Text text = text_create(arena);
    text_format(&text, "%s %d.%d", source_digest, major, minor);
    return text;
}

// ---- The worker's side ----

static void run_job(const Nvrtc *compiler, Bytes request, Text *answer) {
    Arena *arena = arena_scratch();
    NvrtcJob *job = NEW(arena, NvrtcJob);
    *job = (NvrtcJob){arena, compiler};
    job->options = read_strings(arena, &request);
    job->names = read_strings(arena, &request);
    job->texts = read_strings(arena, &request);
    const Bytes image = nvrtc_run(job, arena);
    record_put_word(answer, KILN_OK);
    record_put_bytes(answer, image);
}

static bool answer_job(const Nvrtc *compiler, Arena *arena) {
    const Bytes request = receive_message(STDIN_FILENO, arena);
    if (!request.data)
        return false;
    Text answer = text_create(arena);
    kiln_status status;
    CATCH(status, run_job(compiler, request, &answer));
    if (status) {
        answer = text_create(arena);
        record_put_word(&answer, kiln_status_code(status));
        record_put_string(&answer, kiln_status_message(status));
        kiln_status_free(status);
    }
    return send_message(STDIN_FILENO, &answer);
}

// So that a job does not run on when its build has been killed.
static void *exit_on_hangup(void *unused) {
    (void)unused;
    while (poll(&(struct pollfd){STDIN_FILENO, POLLRDHUP}, 1, -1) < 0 && errno == EINTR) {
    }
    _exit(0);
}

static void serve(void) {
    pthread_t watcher;
    thread_start(&watcher, exit_on_hangup, NULL);
    Bytes greeting = receive_message(STDIN_FILENO, arena_scratch());
    Nvrtc *compiler = &nvrtc_compilers[record_word(&greeting) % NVRTC_VERSIONS];
    compiler->library.file = record_string(&greeting);
    if (!library_load(&compiler->library))
        return;
    const Text own = identity(arena_scratch(), compiler);
    for (bool goes_on = send_message(STDIN_FILENO, &own); goes_on;) {
        Arena *arena = arena_scratch();
        goes_on = answer_job(compiler, arena);
        arena_destroy(arena);
    }
}

#ifdef __x86_64__
__attribute__((force_align_arg_pointer)) // nothing has called it, so the stack lacks a return address
#endif
_Noreturn void
compile_worker_main(void) {
    prctl(PR_SET_NAME, "kiln-nvrtc");
#ifdef SYS_close_range
    syscall(SYS_close_range, STDERR_FILENO + 1, ~0U, 0); // whatever the application left open
#endif
#ifdef __GLIBC__
    // Each job would give its memory back, and the next would fault it in again.
    enum { KEPT_BYTES = 32 << 20 };
    mallopt(M_TRIM_THRESHOLD, 4 * KEPT_BYTES);
    mallopt(M_MMAP_THRESHOLD, KEPT_BYTES);
#endif
    kiln_status status;
    CATCH(status, serve());
    _exit(status != NULL);
}

// ---- Starting and ending them ----

typedef struct {
    atomic_bool is_taken;
    pid_t process; // 0 unless it is running
    int socket;
    bool owes_answer;
} Worker;

struct CompileWorkers {
    Gpu *gpu;
    const char *loader, *library;
    atomic_bool cannot_start;
    Worker *workers;
    int count;
};

// NULL unless this code is in a file that starts as a worker. It is not in a program that links Kiln statically.
static const char *library_path(void) {
    Dl_info own;
    if (!dladdr(nvrtc_compilers, &own))
        return NULL;
    const uintptr_t entry = (uintptr_t)own.dli_fbase + ((const ElfW(Ehdr) *)own.dli_fbase)->e_entry;
    return entry == (uintptr_t)compile_worker_main ? own.dli_fname : NULL;
}

static const char *loader_path(void) {
    Dl_info loader;
    const uintptr_t base = getauxval(AT_BASE);
    return base && dladdr((void *)base, &loader) ? loader.dli_fname : NULL; // NOLINT(performance-no-int-to-ptr)
}

// Unlike closing it, this reaches the worker even if the application has forked since.
static void dismiss(const Worker *worker) {
    if (worker->process)
        shutdown(worker->socket, SHUT_RDWR);
}

// Returns the signal that ended it, or 0.
static int stop(Worker *worker) {
    if (!worker->process)
        return 0;
    dismiss(worker);
    close(worker->socket);
    int status = 0;
    while (waitpid(worker->process, &status, 0) < 0 && errno == EINTR) {
    }
    worker->process = 0;
    worker->owes_answer = false;
    return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
}

static void close_workers(void *resource) {
    CompileWorkers *workers = resource;
    workers->gpu->workers = NULL;
    for (int i = 0; i < workers->count; i++)
        dismiss(&workers->workers[i]);
    for (int i = 0; i < workers->count; i++)
        stop(&workers->workers[i]);
}

void compile_workers_open(Device *device, Arena *arena, int count) {
    const char *setting = secure_getenv("KILN_CUDA_WORKERS"), *loader = loader_path(), *library = library_path();
    if ((setting && *setting && !parse_switch("KILN_CUDA_WORKERS", setting)) || !loader || !library ||
        getauxval(AT_SECURE))
        return;
    CompileWorkers *workers = NEW(arena, CompileWorkers);
    *workers =
        (CompileWorkers){gpu_of(device), loader, library, .workers = NEW_ARRAY(arena, Worker, count), .count = count};
    arena_defer(arena, close_workers, workers);
    workers->gpu->workers = workers;
}

// Ctrl-C reaches the whole process group, and what follows from it is for the application to say.
static bool spawn(const CompileWorkers *workers, Worker *worker) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return false;
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGINT);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    char *const arguments[] = {(char *)workers->loader, (char *)workers->library, NULL};
    pid_t process = 0;
    const bool started = !posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO) &&
                         !posix_spawn(&process, workers->loader, &actions, &attributes, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    close(ends[1]);
    if (!started)
        close(ends[0]);
    worker->process = started ? process : 0;
    worker->socket = ends[0];
    return started;
}

static Bytes ask(Worker *worker, const Text *request) {
    worker->owes_answer = true;
    const Bytes answer =
        send_message(worker->socket, request) ? receive_message(worker->socket, request->arena) : (Bytes){0};
    worker->owes_answer = !answer.data;
    return answer;
}

static bool start(CompileWorkers *workers, Worker *worker, const Nvrtc *compiler, Arena *arena) {
    Text greeting = text_create(arena);
    record_put_word(&greeting, (uint64_t)(compiler - nvrtc_compilers));
    record_put_string(&greeting, compiler->library.path);
    const Text own = identity(arena, compiler);
    const Bytes answer = !workers->cannot_start && spawn(workers, worker) ? ask(worker, &greeting) : (Bytes){0};
    if (answer.data && answer.size == own.size && !memcmp(answer.data, own.data, own.size))
        return true;
    workers->cannot_start = true;
    stop(worker);
    return false;
}

// ---- Jobs ----

static void put_back(void *resource) {
    Worker *worker = resource;
    if (worker->owes_answer)
        stop(worker);
    worker->is_taken = false;
}

// Until `arena` ends. NULL if all are taken.
static Worker *take(CompileWorkers *workers, Arena *arena) {
    for (int i = 0; workers && i < workers->count; i++)
        if (!atomic_exchange(&workers->workers[i].is_taken, true)) {
            arena_defer(arena, put_back, &workers->workers[i]);
            return &workers->workers[i];
        }
    return NULL;
}

static bool is_crash(int ending) {
    return ending == SIGSEGV || ending == SIGBUS || ending == SIGABRT || ending == SIGILL || ending == SIGFPE;
}

// The data is NULL if the worker has ended, as when it is killed. A crash fails instead, since compiling the same
// kernel here would crash the application.
static Bytes run_in(Worker *worker, const NvrtcJob *job, Arena *scratch) {
    Text request = text_create(scratch);
    put_strings(&request, &job->options);
    put_strings(&request, &job->names);
    put_strings(&request, &job->texts);
    Bytes answer = ask(worker, &request);
    if (!answer.data && is_crash(stop(worker)))
        fail(KILN_INTERNAL, "%s does not compile: NVRTC crashed on it", job->names.items[0]);
    const kiln_code code = answer.data ? (kiln_code)record_word(&answer) : KILN_OK;
    if (code != KILN_OK)
        fail(code, "%s", record_string(&answer));
    return answer.data ? record_bytes(&answer) : answer;
}

Bytes compile_in_worker(CompileWorkers *workers, const NvrtcJob *job, Arena *arena) {
    Arena *scratch = arena_scratch();
    Worker *worker = take(workers, scratch);
    Bytes image = {0};
    if (worker && (worker->process || start(workers, worker, job->compiler, scratch)))
        image = run_in(worker, job, scratch);
    if (image.data)
        image.data = arena_copy(arena, image.data, image.size);
    arena_destroy(scratch);
    return image;
}
