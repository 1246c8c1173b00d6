#include "backend/plugin_tactic.h"

#include "backend/labels.h"

#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

void plugin_load(EngineSource *source, const char *path) {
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

typedef const char *(*PluginEntry)(const kiln_plugin_call *call);

static PluginEntry entry_for(const Device *device, const Group *group) {
    const kiln_plugin_operator *custom = group->anchor->attrs.plugin->custom;
    return device->is_host ? custom->run_cpu : custom->enqueue_cuda;
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    if (!entry_for(device, group))
        fail(KILN_UNSUPPORTED, "%s: its plugin has no entry point for the %s; choose the other device",
             origin_label(arena_scratch(), group->anchor->origin), device->is_host ? "CPU" : "GPU");
    VEC_PUSH(proposals->arena, &proposals->configs, (Config){0});
}

static void load(Kernel *kernel, Bytes built) { (void)kernel, (void)built; }

static kiln_plugin_tensor tensor_at(const Group *group, const KernelArgs *call, int port) {
    const Node *node = group->ports[port].node;
    kiln_plugin_tensor tensor = {node->dtype, node->shape.rank, .data = call->ports[port]};
    for (int axis = 0; axis < tensor.rank; axis++)
        tensor.shape[axis] = dim_eval(node->shape.dims[axis], call->symbols, NULL);
    return tensor;
}

static bool is_empty(const kiln_plugin_tensor *tensor) {
    for (int axis = 0; axis < tensor->rank; axis++)
        if (!tensor->shape[axis])
            return true;
    return false;
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const Group *group = kernel->group;
    const Node *anchor = group->anchor;
    const PluginUse *use = anchor->attrs.plugin;
    kiln_plugin_tensor tensors[MAX_PLUGIN_TENSORS];
    kiln_plugin_tensor *outputs = tensors + anchor->n_in;
    bool has_work = false; // the call is still made if only the workspace has a size
    for (int i = 0; i < anchor->n_in; i++)
        tensors[i] = tensor_at(group, call, anchor->in[i]->attrs.index);
    for (int i = 0; i < use->n_outputs; i++) {
        outputs[i] = tensor_at(group, call, group->n_inputs + i);
        has_work |= !is_empty(&outputs[i]);
    }
    if (!has_work)
        return;

    kiln_plugin_call arguments = {use->n_attributes, anchor->n_in, use->n_outputs, use->attributes, tensors, outputs};
    if (group->n_inputs + use->n_outputs < group->n_ports)
        arguments.workspace = call->ports[group->n_ports - 1];
    if (!kernel->device->is_host)
        arguments.stream = kernel->device->ops->stream_native(call->stream);
    const char *problem = entry_for(kernel->device, group)(&arguments);
    if (problem)
        fail(KILN_BAD_DATA, "the plugin for %s failed: %s", use->custom->name, problem);
}

const Tactic plugin_tactic = {.name = "plugin", .generic = true, .propose = propose, .load = load, .enqueue = enqueue};
