// NVRTC's calls, done by the host's C++ compiler. The twins in ptx/ take the place of the kernels' own PTX headers.
#include "double.h"
#include "image.h"

#include <ctype.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PATH_SIZE = 1024, MAX_OPEN_FOLDERS = 8 };

typedef struct {
    char *data; // terminated
    size_t size;
} Contents;

struct _nvrtcProgram {
    char folder[PATH_SIZE / 2];
    char *name;
    ImageHeader header;
    Contents log, object;
};

typedef struct {
    char text[PATH_SIZE];
} Path;

static const int architectures[] = {75, 80, 86, 87, 89, 90, 100, 120};

static Path path_in(nvrtcProgram program, const char *name) {
    Path path;
    (void)snprintf(path.text, sizeof path.text, "%s/%s", program->folder, name);
    return path;
}

static Contents read_file(const char *path) {
    struct stat status = {0};
    FILE *file = fopen(path, "rbe");
    if (file)
        fstat(fileno(file), &status);
    Contents contents = {allocate_zeroed((size_t)status.st_size + 1)};
    if (file) {
        contents.size = fread(contents.data, 1, (size_t)status.st_size, file);
        (void)fclose(file);
    }
    return contents;
}

static FILE *create_file(nvrtcProgram program, const char *name) {
    Path path = path_in(program, name);
    for (char *slash = path.text + strlen(program->folder) + 1; (slash = strchr(slash, '/')); *slash++ = '/') {
        *slash = '\0';
        mkdir(path.text, S_IRWXU);
    }
    FILE *file = fopen(path.text, "we");
    if (!file)
        abort();
    return file;
}

static void write_source(nvrtcProgram program, const char *name, const char *text) {
    FILE *file = create_file(program, name);
    if (strncmp(name, "ptx/", strlen("ptx/")) == 0)
        (void)fprintf(file, "#include \"%s/%s\"\n", DOUBLE_FOLDER, name);
    else
        (void)fputs(text, file);
    (void)fclose(file);
}

// ---- Versions ----

static int headers_digest;

static void digest_headers(void) {
    glob_t found;
    if (glob(DOUBLE_FOLDER "/{*.h,*.cuh,ptx/*}", GLOB_BRACE, NULL, &found) != 0)
        return;
    uint32_t digest = 0;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const Contents contents = read_file(found.gl_pathv[i]);
        for (size_t at = 0; at < contents.size; at++)
            digest = digest * 31 + (uint8_t)contents.data[at];
        free(contents.data);
    }
    globfree(&found);
    headers_digest = (int)(digest >> 1);
}

// The minor version is a digest of the double's headers, so that no kernel is taken from the cache after they change.
nvrtcResult nvrtcVersion(int *major, int *minor) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, digest_headers);
    *major = 13;
    *minor = headers_digest;
    return NVRTC_SUCCESS;
}

const char *nvrtcGetErrorString(nvrtcResult result) { return result ? "NVRTC_ERROR_COMPILATION" : "NVRTC_SUCCESS"; }

nvrtcResult nvrtcGetNumSupportedArchs(int *count) {
    *count = COUNT(architectures);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int *list) {
    memcpy(list, architectures, sizeof architectures);
    return NVRTC_SUCCESS;
}

// ---- Programs ----

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *name, int n_headers,
                               const char *const *headers, const char *const *header_names) {
    nvrtcProgram made = *program = allocate_zeroed(sizeof **program);
    (void)snprintf(made->folder, sizeof made->folder, "%s/kiln-double-XXXXXX", temporary_folder());
    if (!mkdtemp(made->folder))
        abort();
    made->name = strdup(name);
    write_source(made, name, source);
    for (int i = 0; i < n_headers; i++)
        write_source(made, header_names[i], headers[i]);
    return NVRTC_SUCCESS;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(path);
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program) {
    nftw((*program)->folder, remove_entry, MAX_OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
    free((*program)->name);
    free((*program)->log.data);
    free((*program)->object.data);
    free(*program);
    *program = NULL;
    return NVRTC_SUCCESS;
}

// Runs in the program's folder, and keeps what it prints as the log.
static bool run_compiler(nvrtcProgram program, const char *const *arguments) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addchdir_np(&actions, program->folder);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "log", O_WRONLY | O_CREAT | O_TRUNC, S_IRUSR | S_IWUSR);
    char search_path[PATH_SIZE * 4];
    (void)snprintf(search_path, sizeof search_path, "PATH=%s:/usr/bin:/bin", getenv("PATH") ? getenv("PATH") : "");
    char *environment[] = {search_path, "TMPDIR=.", NULL}; // without a sanitizer's LD_PRELOAD
    pid_t child = 0;
    int status = -1;
    if (posix_spawn(&child, arguments[0], &actions, NULL, (char *const *)arguments, environment) == 0)
        while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
        }
    posix_spawn_file_actions_destroy(&actions);
    free(program->log.data);
    program->log = read_file(path_in(program, "log").text);
    return status == 0;
}

// device.cuh turns __launch_bounds__(...) into KERNEL_BEGINS ... KERNEL_NAMED, which the kernel's name follows.
// This blanks those out, and describes each kernel at the end.
static void describe_kernels(nvrtcProgram program) {
    const char *begins = "KERNEL_BEGINS", *named = "KERNEL_NAMED";
    const Contents source = read_file(path_in(program, "expanded.ii").text);
    Contents descriptions = {0};
    FILE *list = open_memstream(&descriptions.data, &descriptions.size);
    int n_kernels = 0;
    for (char *start = source.data; (start = strstr(start, begins)); n_kernels++) {
        char *bounds = start + strlen(begins), *bounds_end = strstr(bounds, named), *end = bounds_end + strlen(named);
        const char *name = end;
        while (isspace((unsigned char)*name) || *name == '#')
            name += *name == '#' ? strcspn(name, "\n") : 1;
        const int length = (int)strcspn(name, "( \n");
        (void)fprintf(list,
                      "extern \"C\" [[gnu::visibility(\"default\")]] const EmulatedKernel %.*s_description =", length,
                      name);
        (void)fprintf(list, " describe_kernel<%.*s>(%.*s, %.*s);\n", length, name, length, name,
                      (int)(bounds_end - bounds), bounds);
        for (; start < end; start++)
            *start = *start == '\n' ? '\n' : ' ';
    }
    (void)fprintf(list, "extern \"C\" [[gnu::visibility(\"default\")]] const int n_kernels = %d;\n", n_kernels);
    (void)fclose(list);
    FILE *file = create_file(program, "described.ii");
    (void)fputs(source.data, file);
    (void)fputs(descriptions.data, file);
    (void)fclose(file);
    free(descriptions.data);
    free(source.data);
}

static bool compile(nvrtcProgram program, long sm, bool has_hopper_features) {
    char architecture[64];
    (void)snprintf(architecture, sizeof architecture, "-D__CUDA_ARCH__=%ld0", sm);
    const char *features = has_hopper_features ? "-D__CUDA_ARCH_FEAT_SM90_ALL" : "-U__CUDA_ARCH_FEAT_SM90_ALL";
    const char *device_header = DOUBLE_FOLDER "/device.cuh";
    if (!run_compiler(program, (const char *[]){DOUBLE_COMPILER, "-E", "-xc++", "-std=c++17", "-nostdinc", "-w", "-I.",
                                                architecture, features, "-include", device_header, program->name, "-o",
                                                "expanded.ii", NULL}))
        return false;
    describe_kernels(program);
    Dl_info own;
    char own_path[PATH_MAX];
    if (!dladdr(architectures, &own) || !realpath(own.dli_fname, own_path))
        return false;
    const char *optimisation = getenv("KILN_DOUBLE_OPTIMISE");
    // clang-format off
    return run_compiler(program, (const char *[]){
        DOUBLE_COMPILER, "-std=c++17", optimisation ? optimisation : "-Og", "-w", "-pipe", "-shared", "-fPIC",
        "-nostdlib", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing", "-fno-math-errno",
        "-fno-stack-protector", "-fno-asynchronous-unwind-tables", "-fsanitize=alignment", "described.ii", own_path,
        "-l:libm.so.6", "-lgcc", "-o", "module.so", NULL});
    // clang-format on
}

static const char *option_value(int n_options, const char *const *options, const char *prefix) {
    for (int i = 0; i < n_options; i++)
        if (strncmp(options[i], prefix, strlen(prefix)) == 0)
            return options[i] + strlen(prefix);
    return NULL;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int n_options, const char *const *options) {
    const CUresult injected = call_begin(__func__, NEEDS_NOTHING);
    call_end(&injected);
    const char *architecture = option_value(n_options, options, "--gpu-architecture=sm_");
    const char *assembled_for = option_value(n_options, options, "--ptxas-options=--gpu-name=sm_");
    if (injected || !architecture)
        return NVRTC_ERROR_COMPILATION;
    char *suffix = NULL;
    memcpy(program->header.magic, IMAGE_MAGIC, sizeof program->header.magic);
    const long sm = strtol(architecture, &suffix, 10);
    program->header.sm = assembled_for ? strtol(assembled_for, NULL, 10) : sm;
    if (!compile(program, sm, *suffix == 'a'))
        return NVRTC_ERROR_COMPILATION;
    program->object = read_file(path_in(program, "module.so").text);
    program->header.size = program->object.size;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *size) {
    *size = program->log.size + 1;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *log) {
    memcpy(log, program->log.data ? program->log.data : "", program->log.size + 1);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t *size) {
    *size = sizeof program->header + program->object.size;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char *cubin) {
    memcpy(cubin, &program->header, sizeof program->header);
    memcpy(cubin + sizeof program->header, program->object.data, program->object.size);
    return NVRTC_SUCCESS;
}
