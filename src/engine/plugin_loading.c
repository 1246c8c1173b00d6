// Loads plugins, and checks what they offer.
#include "engine/engine_source.h"

#include <dlfcn.h>
#include <unistd.h>

void engine_source_load_plugin(EngineSource *source, const char *path) {
    // The loader does not look in the current folder for a bare name.
    bool is_here = !strchr(path, '/') && access(path, F_OK) == 0;
    void *library = dlopen(is_here ? arena_format(source->arena, "./%s", path) : path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        fail(KILN_IO_ERROR, "cannot load the plugin \"%s\": %s", path, dlerror());
    const kiln_plugin *(*entry)(void);
    *(void **)&entry = dlsym(library, "kiln_plugin_entry");
    const kiln_plugin *plugin = entry ? entry() : NULL;
    if (!plugin)
        fail(KILN_INVALID_ARGUMENT,
             "\"%s\" is not a Kiln plugin, since it does not define kiln_plugin_entry; "
             "a TensorRT plugin has to be ported to <kiln/plugin.h>",
             path);
    if (plugin->version < 1 || plugin->version > KILN_PLUGIN_VERSION)
        fail(KILN_UNSUPPORTED, "the plugin \"%s\" is for version %d of the interface, and this Kiln has version %d",
             path, plugin->version, KILN_PLUGIN_VERSION);
    for (int i = 0; i < plugin->operator_count; i++) {
        const kiln_plugin_operator *custom = plugin->operators[i];
        if (!custom || !custom->name || !custom->configure)
            fail(KILN_INVALID_ARGUMENT, "operator %d of the plugin \"%s\" lacks a name or a configure function", i,
                 path);
        VEC_PUSH(source->arena, &source->custom, custom);
    }
}
