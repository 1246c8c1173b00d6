#include "cli/compat/tensorrt_flags.h"

#include "cli/console.h"
#include "cli/engines.h"
#include "cli/host_tensor.h"

#include <strings.h>

void screen_tensorrt_flags(const Arguments *arguments, const Flag *ignored, const Flag *refused,
                           const char *const *reasons) {
    for (int i = 0; i < arguments->flags.count; i++) {
        const char *spelling = arguments->flags.items[i].spelling;
        if (find_flag(refused, spelling))
            die("%s: %s", spelling, reasons[find_flag(refused, spelling) - refused]);
        if (find_flag(ignored, spelling))
            warn("%s has no meaning in Kiln, and is ignored", spelling);
    }
}

// --fp8 only permits what a model's own Q/DQ nodes ask for, which Kiln does in any case.
bool set_tensorrt_precision(kiln_options *options, const Arguments *arguments, const char *plain) {
    const char *floats = flag_value(arguments, "--fp16") || flag_value(arguments, "--best") ? "fp16"
                         : flag_value(arguments, "--bf16")                                  ? "bf16"
                                                                                            : plain;
    const bool is_int8 = flag_value(arguments, "--int8") || flag_value(arguments, "--best");
    check(kiln_options_set(options, "precision", is_int8 ? "int8" : floats));
    if (is_int8)
        check(kiln_options_set(options, "unquantized-precision", floats));
    return is_int8;
}

static void set_layer_precision(kiln_options *options, Named layer) {
    const char *type = equal(layer.value, "bfloat16")      ? "bf16"
                       : starts_with(layer.value, "float") ? formatted("fp%s", layer.value + strlen("float"))
                                                           : layer.value;
    if (!equal(type, "int32")) // integers are never narrowed anyway
        check(kiln_options_set(options, "layer-precision", formatted("%s=%s", layer.name, type)));
}

// The library lets later entries win, so the exact names go last.
void set_layer_precisions(kiln_options *options, Words items, const char *flag) {
    for (int exact = 0; exact <= 1; exact++)
        for (int i = 0; i < items.count; i++) {
            Named layer = parse_named(items.items[i], ':', flag);
            if (exact == !strchr(layer.name, '*'))
                set_layer_precision(options, layer);
        }
}

void set_workspace(kiln_options *options, const char *size, Words pools, double unit) {
    for (int i = 0; i < pools.count; i++) {
        Named pool = parse_named(pools.items[i], ':', "a memory pool");
        if (strcasecmp(pool.name, "workspace") == 0)
            size = pool.value;
        else
            warn("the memory pool %s has no meaning in Kiln, and is ignored", pool.name);
    }
    // Only a size without a unit of its own is a number as a whole.
    if (size && !isnan(parse_number(size)))
        size = formatted("%.0f", floor(parse_number(size) * unit));
    if (size)
        check(kiln_options_set(options, "workspace", formatted("%lld", (long long)parse_size(size, "the workspace"))));
}

void add_named_shapes(NamedShapes *shapes, Words items, const char *flag) {
    for (int i = 0; i < items.count; i++) {
        Named named = parse_named(items.items[i], ':', flag);
        PUSH(*shapes, ((NamedShape){named.name, parse_shape(named.value, flag)}));
    }
}

bool matches_wildcard(const char *pattern, const char *name) {
    const char *star = strchr(pattern, '*');
    if (!star)
        return equal(pattern, name);
    return strncmp(pattern, name, (size_t)(star - pattern)) == 0 && ends_with(name + (star - pattern), star + 1);
}

const HostShape *find_shape(NamedShapes shapes, const char *input) {
    const HostShape *found = NULL;
    for (int i = shapes.count - 1; i >= 0; i--) {
        if (equal(shapes.items[i].name, input))
            return &shapes.items[i].shape;
        if (!found && matches_wildcard(shapes.items[i].name, input))
            found = &shapes.items[i].shape;
    }
    return found;
}

void expect_inputs(const kiln_engine *engine, NamedShapes shapes) {
    Words names = input_names(engine);
    for (int i = 0; i < shapes.count; i++) {
        bool matched = false;
        for (int j = 0; j < names.count; j++)
            matched |= matches_wildcard(shapes.items[i].name, names.items[j]);
        if (!matched)
            die("Cannot find input tensor with name \"%s\" in the network inputs (%s)%s", shapes.items[i].name,
                join(names, ", "), suggestion(shapes.items[i].name, names));
    }
}

static const HostShape *first_given(const HostShape *a, const HostShape *b, const HostShape *c) {
    return a ? a : b ? b : c;
}

static HostShape smallest_shape(const kiln_tensor_info *input) {
    HostShape shape = declared_shape(input);
    for (int axis = 0; axis < shape.rank; axis++)
        shape.sizes[axis] = shape.sizes[axis] < 0 ? 1 : shape.sizes[axis];
    warn(
        "Dynamic dimensions required for input: %s, but no shapes were provided. Automatically overriding shape to: %s",
        input->name, host_shape_text(shape));
    return shape;
}

void set_profile(kiln_options *options, const kiln_engine *interface, int profile, ProfileRequest request,
                 NamedShapes fallback) {
    const NamedShapes all[] = {request.min, request.opt, request.max, fallback};
    for (int i = 0; i < COUNT(all); i++)
        expect_inputs(interface, all[i]);
    for (int i = 0; i < kiln_engine_input_count(interface); i++) {
        const kiln_tensor_info *input = kiln_engine_input(interface, i);
        const HostShape *min = find_shape(request.min, input->name), *opt = find_shape(request.opt, input->name);
        const HostShape *max = find_shape(request.max, input->name), *only = find_shape(fallback, input->name);
        if (min || opt || max) {
            if (!min || !opt || !max)
                warn("input %s lacks a min, opt or max shape, which is taken from the others", input->name);
            set_shape_range(options, profile, input->name, *first_given(min, opt, max), *first_given(opt, max, min),
                            *first_given(max, opt, min));
        } else if (only || has_dynamic_size(declared_shape(input))) {
            HostShape shape = only ? *only : smallest_shape(input);
            set_shape_range(options, profile, input->name, shape, shape, shape);
        }
    }
}
