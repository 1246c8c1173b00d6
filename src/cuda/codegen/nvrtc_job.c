#include "cuda/codegen/nvrtc_job.h"

#include "base/error.h"

enum { LOG_EXCERPT = 2000 };

typedef NvrtcCalls Calls;
static const LibrarySymbol symbols[] = {NVRTC_CALLS(AS_SYMBOL)};

Nvrtc nvrtc_compilers[] = {
    {13, .library =
             LIBRARY("libnvrtc.so.13", &nvrtc_compilers[0].calls, symbols, .companions = "libnvrtc-builtins.so.13.*")},
    {12, .library =
             LIBRARY("libnvrtc.so.12", &nvrtc_compilers[1].calls, symbols, .companions = "libnvrtc-builtins.so.12.*")},
};

static void check(const NvrtcJob *job, nvrtcResult result) {
    if (result != NVRTC_SUCCESS)
        fail(result == NVRTC_ERROR_OUT_OF_MEMORY ? KILN_OUT_OF_MEMORY : KILN_INTERNAL, "NVRTC failed on %s: %s",
             job->names.items[0], job->compiler->calls.nvrtcGetErrorString(result));
}

static void destroy_program(void *argument) {
    NvrtcJob *job = argument;
    (void)job->compiler->calls.nvrtcDestroyProgram(&job->program);
}

static const char *program_log(const NvrtcJob *job, Arena *arena) {
    size_t size = 0;
    check(job, job->compiler->calls.nvrtcGetProgramLogSize(job->program, &size));
    char *log = arena_alloc(arena, size + 1, 1);
    check(job, job->compiler->calls.nvrtcGetProgramLog(job->program, log));
    return log;
}

// Warnings may stand before the first error, and fill the excerpt.
static const char *from_first_error(const char *log) {
    const char *start = strstr(log, "error"), *fatal = strstr(log, "ptxas fatal");
    start = fatal && (!start || fatal < start) ? fatal : start;
    while (start && start > log && start[-1] != '\n')
        start--;
    return start ? start : log;
}

Bytes nvrtc_run(NvrtcJob *job, Arena *arena) {
    const Calls *nvrtc = &job->compiler->calls;
    // The program's name has no folder, so that every #include is a name in the one list.
    const char *file = job->names.items[0], *last_slash = strrchr(file, '/');
    check(job, nvrtc->nvrtcCreateProgram(&job->program, job->texts.items[0], last_slash ? last_slash + 1 : file,
                                         job->names.count - 1, job->texts.items + 1, job->names.items + 1));
    arena_defer(job->arena, destroy_program, job);
    const nvrtcResult result = nvrtc->nvrtcCompileProgram(job->program, job->options.count, job->options.items);
    if (result != NVRTC_SUCCESS && result != NVRTC_ERROR_OUT_OF_MEMORY)
        fail(KILN_INTERNAL, "%s does not compile (%s): %.*s", file, nvrtc->nvrtcGetErrorString(result), LOG_EXCERPT,
             from_first_error(program_log(job, job->arena)));
    check(job, result);
    size_t size = 0;
    check(job, nvrtc->nvrtcGetCUBINSize(job->program, &size));
    char *image = arena_alloc_raw(arena, size);
    check(job, nvrtc->nvrtcGetCUBIN(job->program, image));
    return (Bytes){image, size};
}
