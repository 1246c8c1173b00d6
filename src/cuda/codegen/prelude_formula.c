// Prints a formula as a device function.
#include "base/scalar.h"
#include "cuda/codegen/overflow.h"
#include "cuda/codegen/prelude_index.h"
#include "cuda/codegen/saturation.h"

#include <inttypes.h>

enum { VECTOR_BYTES = 16 };

typedef struct {
    Prelude *prelude;
    const Formula *formula;
    IndexPrinter indices;
    Table *accesses; // loads and stores, by their place in memory
    bool *is_used, *is_printed;
    const char **expressions; // of the values that are defined
    NarrowedStores narrowed;
    // Neighbouring stores under one guard share its branch, which the compiler does not always see by itself.
    Text stores;
    const char *open_guard;
} Printer;

static const Step *step_at(const Printer *printer, Value value) { return &printer->formula->steps.items[value]; }

static const char *compute_name(DType dtype) { return cuda_type_name(dtype_compute(dtype)); }

const char *cuda_literal(Arena *arena, DType dtype, Scalar value) {
    if (dtype_compute(dtype) == KILN_FLOAT32)
        return arena_format(arena, "float_of_bits(0x%08" PRIx32 "U)", bits_of_float((float)value.f));
    if (dtype == KILN_FLOAT64)
        return arena_format(arena, "bit_cast<f64>(0x%016" PRIx64 "ULL)", value.u);
    return arena_format(arena, "(%s)0x%" PRIx64 "ULL", compute_name(dtype), value.u);
}

const char *cuda_map_function(const Prelude *prelude, MapOp map, DType operands) {
    if (dtype_compute(operands) == KILN_FLOAT32) {
        if (map == MAP_MAX || map == MAP_MIN)
            return map == MAP_MAX ? "max_or_nan" : "min_or_nan";
        if (prelude->approximates &&
            (map == MAP_EXP || map == MAP_TANH || map == MAP_SIGMOID || map == MAP_DIV || map == MAP_RSQRT ||
             map == MAP_GELU || map == MAP_GELU_TANH || map == MAP_SIN || map == MAP_COS))
            return arena_format(prelude->arena, "fast_%s", map_name(map));
    }
    const bool is_long = dtype_is_float(operands) &&
                         (map == MAP_SIN || map == MAP_COS || map == MAP_TAN || map == MAP_REM || map == MAP_POW);
    return arena_format(prelude->arena, is_long ? "out_of_line<map_%s_%s>" : "map_%s_%s", map_name(map),
                        compute_name(operands));
}

static const char *cast_text(Arena *arena, DType from, DType to, Value x) {
    if (to == KILN_BOOL)
        return arena_format(arena, "v%d != 0", x);
    const char *truncate = "";
    if (dtype_is_float(from) && !dtype_is_float(to)) {
        bool fits_i32 = from == KILN_FLOAT32 && dtype_bits(to) < 32;
        truncate = fits_i32 ? "__float2int_rz" : to == KILN_UINT64 ? "truncate_to_u64" : "truncate_to_i64";
    }
    return arena_format(arena, "widen(narrow<%s>((%s)%s(v%d)))", cuda_type_name(to), compute_name(to), truncate, x);
}

// NULL unless the value is a byte that is defined as `vector[lane]`.
static const char *lane_to_float_text(const Printer *printer, Value value) {
    const Step *step = step_at(printer, value);
    const char *text = printer->expressions[value], *bracket = text ? strrchr(text, '[') : NULL;
    if (!bracket || step->kind == STEP_MAP || (step->dtype != KILN_INT8 && step->dtype != KILN_UINT8) ||
        text[strlen(text) - 1] != ']')
        return NULL;
    return arena_format(printer->prelude->arena, "lane_to_float(%.*s, %.*s)", (int)(bracket - text), text,
                        (int)strlen(bracket) - 2, bracket + 1);
}

static const char *map_text(const Printer *printer, const Step *step) {
    Arena *arena = printer->prelude->arena;
    const Value *args = step->args;
    const DType operands = dtype_compute(step_at(printer, args[0])->dtype);
    if (step->map == MAP_SELECT)
        return arena_format(arena, "v%d ? v%d : v%d", args[0], args[1], args[2]);
    if (step->map == MAP_CAST) {
        const char *from_lane = step->dtype == KILN_FLOAT32 ? lane_to_float_text(printer, args[0]) : NULL;
        return from_lane ? from_lane : cast_text(arena, operands, step->dtype, args[0]);
    }
    if (step->map == MAP_BITCAST)
        return arena_format(arena, "bit_cast<%s>(v%d)", compute_name(step->dtype), args[0]);
    for (int i = 0; i < 2 && step->map == MAP_MUL && operands == KILN_FLOAT32 && printer->prelude->approximates; i++) {
        const Step *gate = step_at(printer, args[i]);
        if (gate->kind == STEP_MAP && gate->map == MAP_SIGMOID && gate->args[0] == args[1 - i])
            return arena_format(arena, "fast_swish(v%d)", args[1 - i]);
    }
    const char *function = cuda_map_function(printer->prelude, step->map, operands);
    return step->n_args == 1 ? arena_format(arena, "%s(v%d)", function, args[0])
                             : arena_format(arena, "%s(v%d, v%d)", function, args[0], args[1]);
}

static void define(Printer *printer, Value value, const char *expression) {
    text_format(&printer->prelude->text, "    const %s v%d = %s;\n", compute_name(step_at(printer, value)->dtype),
                value, expression);
    printer->expressions[value] = expression;
    printer->is_printed[value] = true;
}

// ---- Loads and stores ----

typedef struct {
    int64_t kind, dtype, port;
    DimKey index, guard;
} AccessKey;

static AccessKey access_key(const Step *step, int64_t constant) {
    return (AccessKey){step->kind, step->dtype, step->port, dim_key((Dim){constant, step->index.poly}),
                       dim_key(step->guard)};
}

// The widest aligned run of neighbouring accesses that has `step` in it. Returns its length.
static int find_run(const Printer *printer, const Step *step, Value *run) {
    const int alignment =
        step->port == PORT_LOCAL ? VECTOR_BYTES : printer->formula->group->ports[step->port].alignment;
    for (int width = (int)min_i64(VECTOR_BYTES, alignment) / dtype_size(step->dtype); width > 1; width /= 2) {
        if (dim_divisor((Dim){0, step->index.poly}) % width)
            continue;
        int found = 0;
        for (; found < width; found++) {
            AccessKey key = access_key(step, (step->index.constant & -(int64_t)width) + found);
            const Step *neighbour = table_get(printer->accesses, &key, sizeof key);
            if (!neighbour)
                break;
            run[found] = (Value)(neighbour - printer->formula->steps.items);
        }
        if (found == width)
            return width;
    }
    run[0] = (Value)(step - printer->formula->steps.items);
    return 1;
}

// The constant is added to the pointer, where the instruction takes it for free.
static const char *address_text(Printer *printer, const Step *step) {
    Arena *arena = printer->prelude->arena;
    const char *base = step->port == PORT_LOCAL ? "local" : arena_format(arena, "args.ports[%d]", step->port);
    return arena_format(arena, "((%s *)%s + %s + %" PRId64 "LL)", cuda_type_name(step->dtype), base,
                        index_text(&printer->indices, (Dim){0, step->index.poly}), step->index.constant);
}

static void print_load(Printer *printer, Value value) {
    Arena *arena = printer->prelude->arena;
    Value run[VECTOR_BYTES];
    const int width = find_run(printer, step_at(printer, value), run);
    const char *address = address_text(printer, step_at(printer, run[0]));
    const char *guard = condition_text(&printer->indices, step_at(printer, value)->guard);
    if (width == 1) {
        define(printer, value, arena_format(arena, "%s ? widen(*%s) : 0", guard, address));
        return;
    }
    text_format(&printer->prelude->text, "    const auto run%d = load_packed<%d>(%s, %s);\n", run[0], width, address,
                guard);
    for (int lane = 0; lane < width; lane++)
        define(printer, run[lane], arena_format(arena, "run%d[%d]", run[0], lane));
}

// Whether a run of stores just moves a run of loads, which then needs no unpacking.
static bool is_plain_copy(const Printer *printer, const Value *stores, int width, Value *first_load) {
    const Step *load = step_at(printer, step_at(printer, stores[0])->args[0]);
    Value loads[VECTOR_BYTES];
    if (width == 1 || load->kind != STEP_LOAD || load->dtype != step_at(printer, stores[0])->dtype ||
        find_run(printer, load, loads) != width)
        return false;
    for (int lane = 0; lane < width; lane++)
        if (step_at(printer, stores[lane])->args[0] != loads[lane])
            return false;
    *first_load = loads[0];
    return true;
}

static void print_store(Printer *printer, Value value) {
    Text *text = &printer->prelude->text;
    Value run[VECTOR_BYTES];
    const Step *step = step_at(printer, value);
    const int width = find_run(printer, step, run);
    const char *address = address_text(printer, step_at(printer, run[0]));
    const char *guard = condition_text(&printer->indices, step->guard);
    for (int lane = 0; lane < width; lane++) {
        printer->is_printed[run[lane]] = true;
        print_narrowed(text, &printer->narrowed, step_at(printer, run[lane]), guard);
    }
    Value copied;
    if (is_plain_copy(printer, run, width, &copied)) {
        text_format(text, "    if (%s) store_packed(%s, run%d);\n", guard, address, copied);
        return;
    }
    if (print_saturated_store(printer->prelude, printer->formula, run, width, address, guard))
        return;
    text = &printer->stores;
    if (!printer->open_guard || strcmp(printer->open_guard, guard) != 0)
        text_format(text, "%s    if (%s) {\n", printer->open_guard ? "    }\n" : "", guard);
    printer->open_guard = guard;
    text_format(text, "        { const %s all[] = {", compute_name(step->dtype));
    for (int lane = 0; lane < width; lane++)
        text_format(text, "%sv%d", lane ? ", " : "", step_at(printer, run[lane])->args[0]);
    if (width == 1)
        text_format(text, "}; *%s = narrow<%s>(all[0]); }\n", address, cuda_type_name(step->dtype));
    else
        text_format(text, "}; store_packed(%s, all); }\n", address);
}

// ---- The function ----

static void print_bind(Printer *printer, const Step *step) {
    const Atom *variable = dim_as_atom(step->index);
    const char *name =
        variable ? variable->name : arena_format(printer->prelude->arena, "unused%d", printer->indices.n_declared++);
    const char *extent = index_text(&printer->indices, step->extent);
    const char *guard = condition_text(&printer->indices, step->guard);
    if (step->mode == INDEX_CHECKED)
        text_format(&printer->prelude->text, "    const Index %s = check_index(args, v%d, %s, %s, %d);\n", name,
                    step->args[0], extent, guard, step->node->id);
    else
        text_format(&printer->prelude->text, "    const Index %s = clamp_index(v%d, %s);\n", name, step->args[0],
                    extent);
}

static void print_step(Printer *printer, Value value) {
    Arena *arena = printer->prelude->arena;
    const Step *step = step_at(printer, value);
    switch (step->kind) {
    case STEP_LITERAL: define(printer, value, cuda_literal(arena, step->dtype, step->literal)); break;
    case STEP_INDEX:
        define(printer, value,
               step->dtype == KILN_BOOL ? condition_text(&printer->indices, step->index)
                                        : index_text(&printer->indices, step->index));
        break;
    case STEP_GIVEN:
        define(printer, value, step->n_args ? arena_format(arena, "%s(v%d)", step->name, step->args[0]) : step->name);
        break;
    case STEP_LOAD: print_load(printer, value); break;
    case STEP_MAP: define(printer, value, map_text(printer, step)); break;
    case STEP_BIND: print_bind(printer, step); break;
    case STEP_STORE: print_store(printer, value); break;
    case STEP_YIELD: text_format(&printer->prelude->text, "    %s = v%d;\n", step->name, step->args[0]); break;
    }
}

static bool is_result(const Step *step) { return step->kind == STEP_STORE || step->kind == STEP_YIELD; }

static Printer begin_function(Prelude *prelude, const char *name, const char *parameters, const Formula *formula) {
    Arena *arena = prelude->arena;
    const int count = formula->steps.count;
    Printer printer = {prelude,
                       formula,
                       {prelude, table_create(arena)},
                       table_create(arena),
                       NEW_ARRAY(arena, bool, count),
                       NEW_ARRAY(arena, bool, count),
                       NEW_ARRAY(arena, const char *, count),
                       narrowed_stores(arena, formula),
                       text_create(arena)};
    for (Value value = count - 1; value >= 0; value--) {
        const Step *step = step_at(&printer, value);
        if (!(printer.is_used[value] |= is_result(step) || step->kind == STEP_BIND))
            continue;
        prelude_need_type(prelude, step->dtype);
        for (int i = 0; i < step->n_args; i++)
            printer.is_used[step->args[i]] = true;
        if (step->kind == STEP_LOAD || step->kind == STEP_STORE) {
            AccessKey key = access_key(step, step->index.constant);
            table_put(printer.accesses, &key, sizeof key, (void *)step);
        }
    }
    text_format(&prelude->text, "DEVICE auto %s(const Args &args%s%s) {\n", name, *parameters ? ", " : "", parameters);
    return printer;
}

static void print_steps(Printer *printer) {
    for (int results = 0; results < 2; results++)
        for (Value value = 0; value < printer->formula->steps.count; value++)
            if (printer->is_used[value] && !printer->is_printed[value] && is_result(step_at(printer, value)) == results)
                print_step(printer, value);
    if (printer->open_guard)
        text_format(&printer->prelude->text, "%s    }\n", printer->stores.data);
}

static void end_function(Printer *printer) {
    Text *text = &printer->prelude->text;
    if (printer->narrowed.any)
        text_format(text, "    %s narrowed;\n", printer->narrowed.type);
    print_steps(printer);
    text_format(text, "%s}\n", printer->narrowed.any ? "    check_overflow<1>(args, &narrowed);\n" : "");
}

void prelude_formula(Prelude *prelude, const char *name, const char *parameters, const Formula *formula) {
    Printer printer = begin_function(prelude, name, parameters, formula);
    end_function(&printer);
}

void prelude_finish(Prelude *prelude, const char *parameters, const Formula *formula) {
    Arena *arena = prelude->arena;
    text_format(&prelude->text, "typedef %s Narrowed;\nstatic ", narrowed_stores(arena, formula).type);
    Printer printer =
        begin_function(prelude, "finish", arena_format(arena, "Narrowed &narrowed, %s", parameters), formula);
    print_steps(&printer);
    text_format(&prelude->text, "}\n");
}

static void print_in_stages(Prelude *prelude, const char *name, const char *parameters, const char *later_parameters,
                            const Formula *formula, bool loads_all) {
    Printer printer = begin_function(prelude, name, parameters, formula);
    // A load that comes after an index from data may depend on it.
    for (Value value = 0; value < formula->steps.count && step_at(&printer, value)->kind != STEP_BIND; value++) {
        const Step *step = step_at(&printer, value);
        if (step->kind == STEP_LOAD && step->port != PORT_LOCAL &&
            (loads_all || formula->group->ports[step->port].is_constant) && printer.is_used[value] &&
            !printer.is_printed[value])
            print_load(&printer, value);
    }
    text_format(&prelude->text, "return [=, &args](%s) __attribute__((always_inline)) {\n", later_parameters);
    end_function(&printer);
    text_format(&prelude->text, ";}\n");
}

void prelude_formula_staged(Prelude *prelude, const char *name, const char *parameters, const char *later_parameters,
                            const Formula *formula) {
    print_in_stages(prelude, name, parameters, later_parameters, formula, false);
}

void prelude_formula_loading_first(Prelude *prelude, const char *name, const char *parameters,
                                   const char *later_parameters, const Formula *formula) {
    print_in_stages(prelude, name, parameters, later_parameters, formula, true);
}
