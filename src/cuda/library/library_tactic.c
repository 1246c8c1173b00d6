#include "cuda/library/library_tactic.h"

#include "cuda/codegen/prelude.h"
#include "cuda/tuning/tiling.h"

#include <inttypes.h>

enum { KIB = 1024, FINISH_THREADS = 256 };

// More seldom helps, and would stay reserved in every context.
static const int64_t most_vendor_workspace = 32 << 20;

// The parameters of a config.
typedef struct {
    int32_t choice;        // among those that the library suggests, from 0
    int32_t workspace_kib; // the most that it may take, with the raw result
} Request;

// What precedes the library's plan and the generated kernel's code.
typedef struct {
    uint64_t version;
    uint64_t plan_size, code_size;
    int64_t workspace;
} VendorPlanHeader;

static uint64_t require_vendor(const Device *device, const Vendor *vendor) {
    const char *path = NULL, *problem = NULL;
    const uint64_t version = vendor->find(device, &path, &problem);
    if (!version)
        fail(KILN_NO_DEVICE, "%s is not available: %s", vendor->name, problem);
    return version;
}

// ---- Proposing ----

static bool is_available(Device *device, const Vendor *vendor) {
    const char *path = NULL, *problem = NULL;
    if (vendor->find(device, &path, &problem))
        return true;
    bool *was_said = vendor == &vendor_cudnn ? &gpu_of(device)->lacks_cudnn : &gpu_of(device)->lacks_cublaslt;
    if (!*was_said)
        log_message(device->log, KILN_LOG_INFO, "the tactics of %s are left out: %s", vendor->name, problem);
    *was_said = true;
    return false;
}

// A roofline, which only has to place the library roughly among the other tactics.
static double estimate_us(const Device *device, const Group *group, double operations) {
    const GpuTarget *target = gpu_target(device);
    const double plain_operations_per_cycle = 1.375 * target->lanes; // of 2 at the peak
    const Node *anchor = group->anchor;
    const bool has_tensor_cores =
        dtype_size(anchor->in[0]->dtype) <= 2 || (anchor->op != OP_ATTENTION && anchor->attrs.gemm.tf32);
    const double per_cycle = fmax(plain_operations_per_cycle, has_tensor_cores ? target->mma_bytes_per_cycle : 0);
    // A library's kernel does not overlap with the one before it, which costs about as much as another launch.
    return 2 * LAUNCH_US + fmax(operations / (per_cycle * target->multiprocessors * target->cycles_per_us),
                                group_bytes(group) / target->bytes_per_us);
}

void propose_choices(Device *device, const Vendor *vendor, const Group *group, double operations, int count,
                     Proposals *proposals) {
    if (device->is_absent || operations <= 0)
        return;
    proposals->lacks_library = !proposals->trusts_library && !is_available(device, vendor);
    if (proposals->lacks_library)
        return;
    const double first_us = estimate_us(device, group, operations), later_choice_penalty = 0.01;
    for (int i = 0; i < count; i++) {
        const Request request = {i, (int32_t)min_i64(proposals->workspace_limit / KIB, INT32_MAX)};
        PROPOSE(proposals, request, first_us * (1 + i * later_choice_penalty));
    }
}

void describe_request(const Config *config, Text *text) {
    text_format(text, "choice %d", CONFIG_READ(Request, config).choice);
}

// ---- The generated epilogue ----

static Dim raw_bytes(const Group *group) {
    const Dim bytes = dim_times(shape_elements(&group->domain), dtype_size(raw_dtype(group)));
    return dim_times(dim_div_up(bytes, dim_of(WORKSPACE_ALIGNMENT)), WORKSPACE_ALIGNMENT);
}

static int finish_width(const Group *group) {
    return dividing_width(group->domain.dims[group->domain.rank - 1], VECTOR_BYTES / dtype_size(raw_dtype(group)));
}

static Dim finish_pieces(const Group *group) {
    return dim_div(shape_elements(&group->domain), dim_of(finish_width(group)));
}

static Bytes compile_finish(Device *device, Arena *arena, const Group *group) {
    const Shape *domain = &group->domain;
    const int last = domain->rank - 1, width = finish_width(group);
    const DType compute = dtype_compute(group->anchor->dtype);
    const Dim pieces_per_row = dim_div(domain->dims[last], dim_of(width));
    Formula *formula = formula_create(arena, group);
    const Dim row = formula_variable(formula, "row", shape_product(domain, 0, last));
    const Dim piece = formula_variable(formula, "piece", pieces_per_row);
    Dim coordinates[MAX_RANK];
    index_split(last, domain->dims, row, coordinates);
    for (int i = 0; i < width; i++) {
        coordinates[last] = dim_plus(dim_times(piece, width), i);
        formula_provide(formula, group->anchor, formula_given(formula, compute, arena_format(arena, "values[%d]", i)));
        formula_store_outputs(formula, coordinates, false);
    }

    Prelude prelude = prelude_create(arena, group);
    prelude_int(&prelude, "THREADS", FINISH_THREADS);
    prelude_int(&prelude, "WIDTH", width);
    prelude_dim(&prelude, "PIECES", finish_pieces(group));
    prelude_dim(&prelude, "PIECES_PER_ROW", pieces_per_row);
    prelude_type(&prelude, "Raw", raw_dtype(group));
    const bool may_overflow = group->kind != GROUP_ATTENTION && group->anchor->overflow_check;
    text_format(&prelude.text, "#define RAW_MAY_OVERFLOW %d\n", may_overflow);
    if (may_overflow) {
        const Gemm gemm = gemm_of(group->anchor);
        prelude_int(&prelude, "IS_CONV", group->kind == GROUP_CONV);
        prelude_dim(&prelude, "SHAPE_M", gemm.m);
        prelude_gemm_terms(&prelude, &gemm);
    }
    prelude_formula(&prelude, "finish_piece",
                    arena_format(arena, "Index row, Index piece, const %s *values", cuda_type_name(compute)), formula);
    return gpu_compile(device, arena, "library/finish.cu", prelude.text.data);
}

// ---- Building ----

// One alignment's worth of the workspace goes to aligning it.
static int64_t room_for_vendor(int64_t limit, int64_t raw) {
    return min_i64(max_i64(limit - raw - WORKSPACE_ALIGNMENT, 0), most_vendor_workspace);
}

Bytes build_with_library(Device *device, const Vendor *vendor, VendorPlanner planner, const Group *group,
                         const Config *config, Arena *arena) {
    const uint64_t version = require_vendor(device, vendor);
    const Request request = CONFIG_READ(Request, config);
    const int64_t limit = (int64_t)request.workspace_kib * KIB, raw = dim_typical(raw_bytes(group));
    Arena *scratch = arena_scratch();
    gpu_enter_for(device, scratch);
    LibraryEpilogue epilogue;
    VendorPlan plan = {0};
    Bytes code = {"", 0};
    if (epilogue_match(scratch, group, &epilogue))
        plan = planner(device, scratch, group, &epilogue, request.choice, room_for_vendor(limit, 0));
    if (!plan.bytes.data && raw + WORKSPACE_ALIGNMENT <= limit) {
        epilogue = epilogue_raw(group);
        plan = planner(device, scratch, group, &epilogue, request.choice, room_for_vendor(limit, raw));
        if (plan.bytes.data)
            code = compile_finish(device, scratch, group);
    }
    if (!plan.bytes.data)
        fail(KILN_UNSUPPORTED, "%s has no such choice for it", vendor->name);

    const VendorPlanHeader header = {version, plan.bytes.size, code.size, plan.workspace};
    Text built = text_create(arena);
    text_append(&built, &header, sizeof header);
    text_append(&built, plan.bytes.data, plan.bytes.size);
    text_append(&built, code.data, code.size);
    arena_destroy(scratch);
    return (Bytes){built.data, built.size};
}

// ---- Loading and running ----

static VendorPlanHeader read_header(Bytes built) {
    VendorPlanHeader header = {0};
    if (built.size >= sizeof header)
        memcpy(&header, built.data, sizeof header);
    if (built.size < sizeof header || header.plan_size > built.size - sizeof header ||
        header.code_size != built.size - sizeof header - header.plan_size || header.workspace < 0 ||
        header.workspace > most_vendor_workspace)
        fail(KILN_BAD_ENGINE, "a library's plan is damaged");
    return header;
}

Loaded load_with_library(Kernel *kernel, const Vendor *vendor, Bytes built) {
    const Group *group = kernel->group;
    const VendorPlanHeader header = read_header(built);
    const uint64_t version = require_vendor(kernel->device, vendor);
    if (version != header.version)
        fail(KILN_NO_DEVICE, "it was planned by %s %" PRIu64 ", and this is %" PRIu64, vendor->name, header.version,
             version);
    const char *plan = (const char *)built.data + sizeof header;
    Loaded loaded = {.plan = {{plan, header.plan_size}, header.workspace}};
    if (header.code_size) {
        loaded.epilogue = epilogue_raw(group);
        loaded.raw_bytes = raw_bytes(group);
        loaded.finish_blocks = dim_div_up(finish_pieces(group), dim_of(FINISH_THREADS));
        loaded.finish = gpu_function(gpu_load(kernel, (Bytes){plan + header.plan_size, header.code_size}), "finish", 0);
    } else if (!epilogue_match(kernel->arena, group, &loaded.epilogue)) {
        fail(KILN_BAD_ENGINE, "a library's plan is for another layer");
    }
    kernel->workspace = dim_plus(loaded.raw_bytes, header.workspace);
    if (!dim_is(kernel->workspace, 0))
        kernel->workspace = dim_plus(kernel->workspace, WORKSPACE_ALIGNMENT);

    const LibraryOperand *bias = &loaded.epilogue.bias;
    if (operand_exists(bias) && group->ports[bias->view.port].node->dtype != bias->dtype) {
        const int64_t count = port_span(&group->ports[bias->view.port]).constant;
        kernel->packings[bias->view.port] =
            (Packing){(size_t)(count * dtype_size(bias->dtype)), DIGEST_OF("converted bias", count, bias->dtype)};
    }
    return loaded;
}

void pack_bias(const Kernel *kernel, const Loaded *loaded, const void *dense, void *packed) {
    const LibraryOperand *bias = &loaded->epilogue.bias;
    const Port *port = &kernel->group->ports[bias->view.port];
    const int64_t count = port_span(port).constant;
    for (int64_t i = 0; i < count; i++)
        scalar_store(bias->dtype, packed, i, scalar_load(port->node->dtype, dense, i));
}

static char *aligned_workspace(const KernelArgs *call) {
    return (char *)call->workspace + -(uintptr_t)call->workspace % WORKSPACE_ALIGNMENT;
}

void *operand_address(const LibraryOperand *operand, const KernelArgs *call) {
    if (!operand_exists(operand))
        return NULL;
    if (operand->view.port == RAW_RESULT)
        return aligned_workspace(call);
    return (char *)call->ports[operand->view.port] + size_in(call, operand->view.offset) * dtype_size(operand->dtype);
}

void *vendor_workspace(const Loaded *loaded, const KernelArgs *call) {
    return loaded->plan.workspace ? aligned_workspace(call) + size_in(call, loaded->raw_bytes) : NULL;
}

void finish_call(const Kernel *kernel, const Loaded *loaded, const KernelArgs *call) {
    if (!loaded->finish)
        return;
    const char *raw = aligned_workspace(call);
    const GpuGrid grid = {{size_in(call, loaded->finish_blocks)}, FINISH_THREADS};
    LAUNCH_WITH(kernel, call, loaded->finish, grid, (void *)&raw);
}
