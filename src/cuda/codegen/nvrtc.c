// Compiling kernels with NVRTC.
#include "backend/disk_cache.h"
#include "base/digest.h"
#include "base/embedded.h"
#include "base/file.h"
#include "cuda/cuda.h"
#include "cuda/driver/gpu.h"
#include "cuda/driver/target.h"
#include "cuda/vendor/nvrtc_api.h"

typedef struct {
    NVRTC_CALLS(AS_MEMBER)
} Calls;

typedef struct {
    int major;
    Calls calls;
    Library library;
} Nvrtc;

static const LibrarySymbol symbols[] = {NVRTC_CALLS(AS_SYMBOL)};
static Nvrtc compilers[] = {
    {13, .library = LIBRARY("libnvrtc.so.13", &compilers[0].calls, symbols, .companions = "libnvrtc-builtins.so.13.*")},
    {12, .library = LIBRARY("libnvrtc.so.12", &compilers[1].calls, symbols, .companions = "libnvrtc-builtins.so.12.*")},
};

enum { MAX_ARCHITECTURES = 128, MAX_OPTIONS = 8, LOG_EXCERPT = 2000 };

// ---- Choosing the compiler ----

static bool can_target(const Nvrtc *compiler, int sm) {
    int count = 0, architectures[MAX_ARCHITECTURES];
    if (compiler->calls.nvrtcGetNumSupportedArchs(&count) != NVRTC_SUCCESS || count > MAX_ARCHITECTURES ||
        compiler->calls.nvrtcGetSupportedArchs(architectures) != NVRTC_SUCCESS)
        return false;
    for (int i = 0; i < count; i++)
        if (architectures[i] == sm)
            return true;
    return false;
}

// A driver runs machine code from any compiler up to its own major version.
static bool suits_driver(const Nvrtc *compiler, const Gpu *gpu) {
    return gpu->device.is_absent || compiler->major <= cuda_major(gpu->driver_version);
}

static CompilerVersion version_of(const Nvrtc *compiler) {
    CompilerVersion version = {.path = compiler->library.path};
    (void)compiler->calls.nvrtcVersion(&version.major, &version.minor);
    return version;
}

_Noreturn static void fail_without_compiler(const Gpu *gpu) {
    Text reasons = text_create(arena_scratch());
    for (int i = 0; i < COUNT(compilers); i++) {
        Nvrtc *compiler = &compilers[i];
        text_format(&reasons, "%s", i ? "; " : "");
        if (!suits_driver(compiler, gpu))
            text_format(&reasons, "NVRTC %d needs a newer driver", compiler->major);
        else if (!library_load(&compiler->library))
            text_format(&reasons, "%s", compiler->library.problem);
        else
            text_format(&reasons, "NVRTC %d.%d cannot target it", compiler->major, version_of(compiler).minor);
    }
    const bool newest_fits = strcmp(target_compilers(gpu->target.sm), "12") != 0 && suits_driver(&compilers[0], gpu);
    fail(KILN_NO_DEVICE,
         "cannot compile for sm_%d (%s). Install NVRTC %s, from the CUDA toolkit or with `pip install %s`",
         gpu->target.sm, reasons.data, target_compilers(gpu->target.sm),
         newest_fits ? "nvidia-cuda-nvrtc" : "nvidia-cuda-nvrtc-cu12");
}

static const Nvrtc *choose_compiler(const Gpu *gpu) {
    for (int i = 0; i < COUNT(compilers); i++) {
        // An absent GPU's driver is not known, and the oldest compiler's code loads on the most.
        Nvrtc *compiler = &compilers[gpu->device.is_absent ? COUNT(compilers) - 1 - i : i];
        if (suits_driver(compiler, gpu) && library_load(&compiler->library) && can_target(compiler, gpu->target.sm))
            return compiler;
    }
    fail_without_compiler(gpu);
}

int cuda_require_compiler(Device *device) { return choose_compiler(gpu_of(device))->major; }

CompilerVersion gpu_compiler_version(Device *device) { return version_of(choose_compiler(gpu_of(device))); }

// ---- Gathering the sources ----

// The kernel's file first, then its prelude, then all that they include.
typedef struct {
    Arena *arena;
    VEC(const char *) names;
    VEC(const char *) texts;
} Sources;

static bool is_named(const char *name, const char *wanted, size_t length) {
    return strncmp(name, wanted, length) == 0 && name[length] == '\0';
}

static void add_source(Sources *sources, const char *name, const char *text) {
    VEC_PUSH(sources->arena, &sources->names, name);
    VEC_PUSH(sources->arena, &sources->texts, text);
}

// A name that is not embedded is left to the compiler, since its #include may be for the CPU's side of a shared file.
static void add_embedded(Sources *sources, const char *name, size_t length) {
    for (int i = 0; i < sources->names.count; i++)
        if (is_named(sources->names.items[i], name, length))
            return;
    for (const EmbeddedFile *file = embedded_kernels; file->name; file++)
        if (is_named(file->name, name, length))
            add_source(sources, file->name, file->text);
}

static Sources gather_sources(Arena *arena, const char *file, const char *prelude) {
    Sources sources = {.arena = arena};
    add_embedded(&sources, file, strlen(file));
    if (sources.names.count == 0)
        fail(KILN_INTERNAL, "there is no kernel source called %s", file);
    add_source(&sources, "prelude.cuh", prelude);
    const char *directive = "#include \"";
    for (int i = 0; i < sources.texts.count; i++)
        for (const char *at = sources.texts.items[i]; (at = strstr(at, directive));) {
            at += strlen(directive);
            add_embedded(&sources, at, strcspn(at, "\""));
        }
    return sources;
}

// ---- Compiling ----

typedef struct {
    const Nvrtc *compiler;
    Sources sources;
    const char *options[MAX_OPTIONS];
    int n_options;
    bool to_ptx;
    nvrtcProgram program;
} NvrtcJob;

static void choose_options(NvrtcJob *job, Arena *arena, const Gpu *gpu, bool with_lines) {
    const char *architecture =
        job->to_ptx ? arena_format(arena, "compute_%d", gpu->target.sm) : target_architecture(arena, &gpu->target);
    job->options[job->n_options++] = arena_format(arena, "--gpu-architecture=%s", architecture);
    job->options[job->n_options++] = "--std=c++17";
    job->options[job->n_options++] = "--device-as-default-execution-space";
    const CompilerVersion version = version_of(job->compiler);
    if (version.major > 12 || version.minor >= 4)
        job->options[job->n_options++] = "--minimal"; // leaves out built-in headers that take time to read
    if (version.major > 12 || version.minor >= 9)
        job->options[job->n_options++] = "--no-cache"; // the driver's cache would only repeat Kiln's
    if (with_lines)
        job->options[job->n_options++] = "--generate-line-info";
}

static Bytes cache_key(const NvrtcJob *job, Arena *arena) {
    const CompilerVersion version = version_of(job->compiler);
    Text key = text_create(arena);
    text_format(&key, "NVRTC %d.%d\n", version.major, version.minor);
    for (int i = 0; i < job->n_options; i++)
        text_format(&key, "%s\n", job->options[i]);
    for (int i = 0; i < job->sources.names.count; i++) {
        const char *text = job->sources.texts.items[i];
        text_format(&key, "%s %s\n", job->sources.names.items[i], digest_text(digest_bytes(text, strlen(text))).text);
    }
    return (Bytes){key.data, key.size};
}

static void check(const NvrtcJob *job, nvrtcResult result) {
    if (result != NVRTC_SUCCESS)
        fail(result == NVRTC_ERROR_OUT_OF_MEMORY ? KILN_OUT_OF_MEMORY : KILN_INTERNAL, "NVRTC failed on %s: %s",
             job->sources.names.items[0], job->compiler->calls.nvrtcGetErrorString(result));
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
    const char *start = strstr(log, "error");
    while (start && start > log && start[-1] != '\n')
        start--;
    return start ? start : log;
}

static Bytes run_compiler(NvrtcJob *job, Arena *arena) {
    const Calls *nvrtc = &job->compiler->calls;
    const Sources *sources = &job->sources;
    // The program's name has no folder, so that every #include is a name in the one list.
    const char *file = sources->names.items[0], *last_slash = strrchr(file, '/');
    check(job, nvrtc->nvrtcCreateProgram(&job->program, sources->texts.items[0], last_slash ? last_slash + 1 : file,
                                         sources->names.count - 1, sources->texts.items + 1, sources->names.items + 1));
    arena_defer(sources->arena, destroy_program, job);
    const nvrtcResult result = nvrtc->nvrtcCompileProgram(job->program, job->n_options, job->options);
    if (result != NVRTC_SUCCESS && result != NVRTC_ERROR_OUT_OF_MEMORY)
        fail(KILN_INTERNAL, "%s does not compile (%s): %.*s", file, nvrtc->nvrtcGetErrorString(result), LOG_EXCERPT,
             from_first_error(program_log(job, sources->arena)));
    check(job, result);
    size_t size = 0;
    check(job, (job->to_ptx ? nvrtc->nvrtcGetPTXSize : nvrtc->nvrtcGetCUBINSize)(job->program, &size));
    char *image = arena_alloc_raw(arena, size);
    check(job, (job->to_ptx ? nvrtc->nvrtcGetPTX : nvrtc->nvrtcGetCUBIN)(job->program, image));
    return (Bytes){image, size};
}

// Writes <folder>/<kernel>-<digest><ending>.
static void dump(const NvrtcJob *job, const char *folder, Bytes key, const char *ending, Bytes content) {
    Arena *arena = job->sources.arena;
    char *stem = arena_format(arena, "%s", job->sources.names.items[0]);
    stem[strcspn(stem, ".")] = '\0';
    for (char *slash = stem; (slash = strchr(slash, '/'));)
        *slash = '_';
    const DigestText digest = digest_text(digest_bytes(key.data, key.size));
    FileWriter *writer = file_create(arena, arena_format(arena, "%s/%s-%s%s", folder, stem, digest.text, ending));
    file_write(writer, content.data, content.size);
    file_commit(writer, false);
}

Bytes gpu_compile(Device *device, Arena *arena, const char *file, const char *prelude) {
    const Gpu *gpu = gpu_of(device);
    const char *dump_folder = secure_getenv("KILN_CUDA_DUMP");
    const bool dumps = dump_folder && *dump_folder;
    Arena *scratch = arena_scratch();
    NvrtcJob *job = NEW(scratch, NvrtcJob);
    job->compiler = choose_compiler(gpu);
    job->sources = gather_sources(scratch, file, prelude);
    job->to_ptx = gpu->builds_ptx;
    choose_options(job, scratch, gpu, dumps);
    const Bytes key = cache_key(job, scratch);
    if (dumps)
        dump(job, dump_folder, key, ".cuh", (Bytes){prelude, strlen(prelude)});

    Bytes image = device->cache ? cache_get(device->cache, arena, CACHE_KERNELS, key) : (Bytes){0};
    if (!image.data) {
        image = run_compiler(job, arena);
        if (device->cache)
            cache_put(device->cache, CACHE_KERNELS, key, image);
    }
    if (dumps)
        dump(job, dump_folder, key, job->to_ptx ? ".ptx" : ".cubin", image);
    arena_destroy(scratch);
    return image;
}
