// Runs the operators of plugins, on either back end.

#include "backend/labels.h"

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
