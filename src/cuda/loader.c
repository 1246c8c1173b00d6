#include "cuda/loader.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <link.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// From libkiln in an installed Python package up to site-packages.
enum { MAX_PACKAGE_DEPTH = 4 };

static void *open_file(Library *library, const char *path) {
    void *handle = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    if (handle)
        return handle;
    // A file that is there but does not load says more than the places where there is none.
    const char *error = dlerror();
    const char *own_absence = strstr(error, ": cannot open shared object file");
    if (!own_absence || strncmp(error, path, strlen(path)) != 0)
        (void)snprintf(library->problem, sizeof library->problem, "%s", error);
    return NULL;
}

// Opens the first file that loads, among those that match the pattern.
PRINTF_LIKE(2, 3) static void *open_matching(Library *library, const char *format, ...) {
    char pattern[PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(pattern, sizeof pattern, format, arguments);
    va_end(arguments);
    glob_t found;
    if (length >= (int)sizeof pattern || glob(pattern, GLOB_NOMAGIC | GLOB_BRACE, NULL, &found) != 0)
        return NULL;
    void *handle = NULL;
    for (size_t i = 0; i < found.gl_pathc && !handle; i++)
        handle = open_file(library, found.gl_pathv[i]);
    globfree(&found);
    return handle;
}

static void *open_in_folders(Library *library, const char *folders) {
    void *handle = NULL;
    while (*folders && !handle) {
        const int length = (int)strcspn(folders, ":");
        if (length > 0)
            handle = open_matching(library, "%.*s/%s", length, folders, library->file);
        folders += length + (folders[length] == ':');
    }
    return handle;
}

static void *open_in_wheel_beside_kiln(Library *library) {
    Dl_info own;
    char folder[PATH_MAX];
    if (!dladdr(library, &own) || !realpath(own.dli_fname, folder))
        return NULL;
    void *handle = NULL;
    for (int depth = 0; depth < MAX_PACKAGE_DEPTH && !handle && strchr(folder, '/'); depth++) {
        *strrchr(folder, '/') = '\0';
        handle = open_matching(library, "%s/nvidia/*/lib/%s", folder, library->file);
    }
    return handle;
}

static void *open_in_installations(Library *library) {
    const char *roots[] = {secure_getenv("CUDA_HOME"), secure_getenv("CUDA_PATH"), "/usr/local/cuda*",
                           secure_getenv("VIRTUAL_ENV"), secure_getenv("CONDA_PREFIX")};
    void *handle = NULL;
    for (int i = 0; i < COUNT(roots) && !handle; i++)
        if (roots[i] && *roots[i])
            handle = open_matching(library, "%s/{lib64,lib,lib/python3*/site-packages/nvidia/*/lib}/%s", roots[i],
                                   library->file);
    return handle;
}

static void *find(Library *library) {
    const char *folders = secure_getenv("KILN_CUDA_LIBRARIES");
    if (folders && *folders) {
        void *handle = open_in_folders(library, folders);
        if (handle || !library->comes_with_driver)
            return handle;
    }
    if (library->comes_with_driver)
        return open_file(library, library->file);
    // A copy that the process has already comes first: two versions of one library do not work side by side.
    void *handle = dlopen(library->file, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle)
        handle = open_in_wheel_beside_kiln(library);
    if (!handle)
        handle = open_file(library, library->file);
    return handle ? handle : open_in_installations(library);
}

static bool bind_calls(Library *library, void *handle) {
    for (int i = 0; i < library->n_symbols; i++) {
        void *address = dlsym(handle, library->symbols[i].name);
        if (!address) {
            (void)snprintf(library->problem, sizeof library->problem, "%.400s is too old: it lacks %s", library->path,
                           library->symbols[i].name);
            return false;
        }
        memcpy((char *)library->calls + library->symbols[i].offset, (const void *)&address, sizeof address);
    }
    return true;
}

static bool load(Library *library) {
    (void)snprintf(library->problem, sizeof library->problem, "%s was not found", library->file);
    void *handle = find(library);
    if (!handle)
        return false;
    const struct link_map *map = NULL;
    const bool has_path = dlinfo(handle, RTLD_DI_LINKMAP, (void *)&map) == 0;
    (void)snprintf(library->path, sizeof library->path, "%s", has_path ? map->l_name : library->file);
    const char *last_slash = strrchr(library->path, '/');
    if (library->companions && last_slash)
        open_matching(library, "%.*s/%s", (int)(last_slash - library->path), library->path, library->companions);
    return bind_calls(library, handle);
}

bool library_load(Library *library) {
    pthread_mutex_lock(&library->lock);
    if (!library->tried)
        library->loaded = load(library);
    library->tried = true;
    pthread_mutex_unlock(&library->lock);
    return library->loaded;
}
