// Compiling kernels: the choice of an NVRTC, their sources and options, and the cache.
#include "backend/disk_cache.h"
#include "base/digest.h"
#include "base/embedded.h"
#include "base/file.h"
#include "cuda/codegen/compile_workers.h"
#include "cuda/cuda.h"
#include "cuda/driver/gpu.h"
#include "cuda/driver/target.h"

enum { MAX_ARCHITECTURES = 128 };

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
    for (int i = 0; i < NVRTC_VERSIONS; i++) {
        Nvrtc *compiler = &nvrtc_compilers[i];
        text_format(&reasons, "%s", i ? "; " : "");
        if (!suits_driver(compiler, gpu))
            text_format(&reasons, "NVRTC %d needs a newer driver", compiler->major);
        else if (!library_load(&compiler->library))
            text_format(&reasons, "%s", compiler->library.problem);
        else
            text_format(&reasons, "NVRTC %d.%d cannot target it", compiler->major, version_of(compiler).minor);
    }
    const bool newest_fits =
        strcmp(target_compilers(gpu->target.sm), "12") != 0 && suits_driver(&nvrtc_compilers[0], gpu);
    fail(KILN_NO_DEVICE,
         "cannot compile for sm_%d (%s). Install NVRTC %s, from the CUDA toolkit or with `pip install %s`",
         gpu->target.sm, reasons.data, target_compilers(gpu->target.sm),
         newest_fits ? "nvidia-cuda-nvrtc" : "nvidia-cuda-nvrtc-cu12");
}

static const Nvrtc *choose_compiler(const Gpu *gpu) {
    for (int i = 0; i < NVRTC_VERSIONS; i++) {
        // An absent GPU's driver is not known, and the oldest compiler's code loads on the most.
        Nvrtc *compiler = &nvrtc_compilers[gpu->device.is_absent ? NVRTC_VERSIONS - 1 - i : i];
        if (suits_driver(compiler, gpu) && library_load(&compiler->library) && can_target(compiler, gpu->target.sm))
            return compiler;
    }
    fail_without_compiler(gpu);
}

int cuda_require_compiler(Device *device) { return choose_compiler(gpu_of(device))->major; }

CompilerVersion gpu_compiler_version(Device *device) { return version_of(choose_compiler(gpu_of(device))); }

// ---- Gathering the sources ----

static bool is_named(const char *name, const char *wanted, size_t length) {
    return strncmp(name, wanted, length) == 0 && name[length] == '\0';
}

static void add_source(NvrtcJob *job, const char *name, const char *text) {
    VEC_PUSH(job->arena, &job->names, name);
    VEC_PUSH(job->arena, &job->texts, text);
}

// A name that is not embedded is left to the compiler, since its #include may be for the CPU's side of a shared file.
static void add_embedded(NvrtcJob *job, const char *name, size_t length) {
    for (int i = 0; i < job->names.count; i++)
        if (is_named(job->names.items[i], name, length))
            return;
    for (const EmbeddedFile *file = embedded_kernels; file->name; file++)
        if (is_named(file->name, name, length))
            add_source(job, file->name, file->text);
}

static void gather_sources(NvrtcJob *job, const char *file, const char *prelude) {
    add_embedded(job, file, strlen(file));
    if (job->names.count == 0)
        fail(KILN_INTERNAL, "there is no kernel source called %s", file);
    add_source(job, "prelude.cuh", prelude);
    const char *directive = "#include \"";
    for (int i = 0; i < job->texts.count; i++)
        for (const char *at = job->texts.items[i]; (at = strstr(at, directive));) {
            at += strlen(directive);
            add_embedded(job, at, strcspn(at, "\""));
        }
}

// ---- Compiling ----

static void choose_options(NvrtcJob *job, Arena *arena, const Gpu *gpu, bool with_lines) {
    const char *architecture = target_architecture(arena, &gpu->target);
    VEC_PUSH(arena, &job->options, arena_format(arena, "--gpu-architecture=%s", architecture));
    if (gpu->real_sm) // it assembles the older target's PTX, which the driver would do one kernel at a time
        VEC_PUSH(arena, &job->options, arena_format(arena, "--ptxas-options=--gpu-name=sm_%d", gpu->real_sm));
    VEC_PUSH(arena, &job->options, "--std=c++17");
    VEC_PUSH(arena, &job->options, "--device-as-default-execution-space");
    const CompilerVersion version = version_of(job->compiler);
    if (version.major > 12 || version.minor >= 4)
        VEC_PUSH(arena, &job->options, "--minimal"); // leaves out built-in headers that take time to read
    if (version.major > 12 || version.minor >= 9)
        VEC_PUSH(arena, &job->options, "--no-cache"); // the driver's cache would only repeat Kiln's
    if (with_lines)
        VEC_PUSH(arena, &job->options, "--generate-line-info");
}

static Bytes cache_key(const NvrtcJob *job, Arena *arena) {
    const CompilerVersion version = version_of(job->compiler);
    Text key = text_create(arena);
    text_format(&key, "NVRTC %d.%d\n", version.major, version.minor);
    for (int i = 0; i < job->options.count; i++)
        text_format(&key, "%s\n", job->options.items[i]);
    for (int i = 0; i < job->names.count; i++) {
        const char *text = job->texts.items[i];
        text_format(&key, "%s %s\n", job->names.items[i], digest_text(digest_bytes(text, strlen(text))).text);
    }
    return (Bytes){key.data, key.size};
}

// Writes <folder>/<kernel>-<digest><ending>.
static void dump(const NvrtcJob *job, const char *folder, Bytes key, const char *ending, Bytes content) {
    Arena *arena = job->arena;
    char *stem = arena_format(arena, "%s", job->names.items[0]);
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
    *job = (NvrtcJob){scratch, choose_compiler(gpu)};
    gather_sources(job, file, prelude);
    choose_options(job, scratch, gpu, dumps);
    const Bytes key = cache_key(job, scratch);
    if (dumps)
        dump(job, dump_folder, key, ".cuh", (Bytes){prelude, strlen(prelude)});

    Bytes image = device->cache ? cache_get(device->cache, arena, CACHE_KERNELS, key) : (Bytes){0};
    if (!image.data) {
        image = compile_in_worker(gpu->workers, job, arena);
        image = image.data ? image : nvrtc_run(job, arena);
        if (device->cache)
            cache_put(device->cache, CACHE_KERNELS, key, image);
    }
    if (dumps)
        dump(job, dump_folder, key, ".cubin", image);
    arena_destroy(scratch);
    return image;
}
