// Keeps a model from reading files outside its own folder.
#include "base/file.h"
#include "onnx/import.h"

#include <errno.h>
#include <limits.h>
#include <sys/stat.h>

// With all links followed; NULL if there is no such file.
static const char *resolve(Arena *arena, const char *path) {
    char resolved[PATH_MAX];
    return realpath(path, resolved) ? arena_format(arena, "%s", resolved) : NULL;
}

static bool is_inside(Arena *arena, const char *path, const char *folder) {
    const char *resolved = resolve(arena, folder);
    if (!resolved)
        return false;
    size_t size = strcmp(resolved, "/") == 0 ? 0 : strlen(resolved);
    return strncmp(path, resolved, size) == 0 && path[size] == '/';
}

const char *onnx_find_external(Arena *arena, const char *model_path, const char *location) {
    if (location[0] == '/')
        fail(KILN_BAD_MODEL, "external data \"%s\" has an absolute path; it must be inside the model's folder",
             location);
    const char *real_model = resolve(arena, model_path);
    const char *folders[] = {file_folder(arena, model_path), file_folder(arena, real_model ? real_model : model_path)};
    const char *path = NULL;
    for (int i = 0; i < COUNT(folders) && !path; i++)
        path = resolve(arena, arena_format(arena, "%s%s", folders[i], location));
    if (!path)
        fail(KILN_IO_ERROR, "cannot open the model's external data \"%s%s\": %s; keep that file beside the model",
             folders[0], location, strerror(errno));
    if (!is_inside(arena, path, folders[0]) && !is_inside(arena, path, folders[1]))
        fail(KILN_BAD_MODEL, "external data \"%s\" is outside the model's folder; move the file beside the model",
             location);
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode))
        fail(KILN_BAD_MODEL, "external data \"%s\" is not a regular file", location);
    return path;
}
