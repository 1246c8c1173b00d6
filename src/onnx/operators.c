#include "onnx/operators.h"

#include "onnx/advice.h"
#include "onnx/custom.h"
#include "onnx/known_attributes.h"

enum { MAX_NAMED_NODES = 5, MAX_LISTED_OPERATORS = 200 };

#define FAMILY_ADDRESS(name) &onnx_##name,
static const OnnxFamily *const families[] = {ONNX_FAMILIES(FAMILY_ADDRESS)};

typedef struct {
    const OnnxRule *rule;
    const char *domain; // its family's
} RuleRow;

typedef VEC(RuleRow) RuleList;

// An operator that the model uses and Kiln lacks.
typedef struct {
    const char *name, *reason;
    const char *nodes[MAX_NAMED_NODES];
    int count;
} Missing;

typedef struct {
    Import *im;
    Table *seen; // full operator name -> Missing
    VEC(Missing *) missing;
    Table *function_sizes; // function -> its number of nodes, once it has been surveyed
    int depth;
} OperatorSurvey;

static RuleRow find_row(const Import *im, const OnnxNode *node, int64_t opset) {
    const RuleList *rows = table_get_string(im->rules, node->op_type);
    RuleRow best = {0};
    for (int i = 0; rows && i < rows->count; i++) {
        const RuleRow row = rows->items[i];
        bool applies = row.domain ? !strcmp(row.domain, node->domain) || !strcmp(row.domain, ANY_DOMAIN)
                                  : !*node->domain && row.rule->since <= opset;
        if (applies && (!best.rule || row.rule->since > best.rule->since))
            best = row;
    }
    return best;
}

const OnnxRule *onnx_find_rule(const Import *im, const OnnxNode *node, int64_t opset) {
    return find_row(im, node, opset).rule;
}

static void check_attributes(const Import *im, const OnnxNode *node, int64_t opset) {
    const RuleRow row = find_row(im, node, opset);
    const char *known = row.rule->attributes ? row.rule->attributes : "";
    if (!row.domain)
        onnx_check_attributes(node, opset);
    else if (strcmp(known, ANY_ATTRIBUTES) != 0)
        onnx_check_listed_attributes(node, strcmp(row.domain, ANY_DOMAIN)
                                               ? known
                                               : arena_format(im->arena, "plugin_namespace plugin_version %s", known));
}

static Key function_key(const char *domain, const char *name, const char *overload) {
    Key key = {0};
    key_put_string(&key, domain);
    key_put_string(&key, name);
    key_put_string(&key, overload);
    return key;
}

OnnxMeaning onnx_find_meaning(const Import *im, const OnnxNode *node, int64_t opset) {
    const kiln_plugin_operator *custom = onnx_find_custom(im, node);
    if (custom)
        return (OnnxMeaning){.custom = custom};
    Key key = function_key(node->domain, node->op_type, node->overload);
    const OnnxFunction *function = table_get(im->functions, key_data(&key), key_size(&key));
    key_end(&key);
    const RuleRow row = find_row(im, node, opset);
    // A model may carry its own definition of a standard operator, for runtimes that lack it.
    return function && (!row.rule || row.domain) ? (OnnxMeaning){.function = function}
                                                 : (OnnxMeaning){.rule = row.rule};
}

static void index_rules(Import *im) {
    im->rules = table_create(im->arena);
    for (int i = 0; i < COUNT(families); i++) {
        for (int j = 0; j < families[i]->count; j++) {
            const OnnxRule *rule = &families[i]->rules[j];
            RuleList *rows = table_get_string(im->rules, rule->name);
            if (!rows) {
                rows = NEW(im->arena, RuleList);
                table_put_string(im->rules, rule->name, rows);
            }
            VEC_PUSH(im->arena, rows, (RuleRow){rule, families[i]->domain});
        }
    }
}

static const char *why_missing(const Import *im, const OnnxNode *node, int64_t opset) {
    const RuleList *rows = table_get_string(im->rules, node->op_type);
    if (*node->domain || !rows || rows->items[0].domain)
        return onnx_advice(node);
    return arena_format(im->arena, "it needs opset %d, and the model has opset %lld", rows->items[0].rule->since,
                        (long long)opset);
}

static void add_missing(OperatorSurvey *survey, const OnnxNode *node, int64_t opset) {
    Arena *arena = survey->im->arena;
    const char *name = arena_format(arena, "%s%s%s", node->domain, *node->domain ? "." : "", node->op_type);
    Missing *missing = table_get_string(survey->seen, name);
    if (!missing) {
        missing = NEW(arena, Missing);
        *missing = (Missing){name, why_missing(survey->im, node, opset)};
        table_put_string(survey->seen, name, missing);
        VEC_PUSH(arena, &survey->missing, missing);
    }
    if (missing->count < MAX_NAMED_NODES)
        missing->nodes[missing->count] = node->name;
    missing->count++;
}

static void check_opset(int64_t opset) {
    if (opset < 0 || opset > INT16_MAX)
        fail(KILN_BAD_MODEL, "the model has the impossible opset %lld", (long long)opset);
}

static int64_t survey_graph(OperatorSurvey *survey, const OnnxGraph *graph, int64_t opset);

static int64_t survey_function(OperatorSurvey *survey, const OnnxFunction *function, int64_t opset) {
    int64_t *size = table_get(survey->function_sizes, &function, sizeof(OnnxFunction *));
    if (size)
        return *size;
    check_opset(function->opset);
    int64_t counted = survey_graph(survey, &function->body, function->opset ? function->opset : opset);
    table_put(survey->function_sizes, &function, sizeof(OnnxFunction *),
              arena_copy(survey->im->arena, &counted, sizeof counted));
    return counted;
}

// Returns how many nodes the graph has once its calls are expanded.
static int64_t survey_graph(OperatorSurvey *survey, const OnnxGraph *graph, int64_t opset) {
    if (++survey->depth > ONNX_MAX_NESTING)
        fail(KILN_UNSUPPORTED,
             "graphs and function calls nest more than %d deep, which is Kiln's limit; a function must not call itself",
             ONNX_MAX_NESTING);
    int64_t size = graph->nodes.count;
    for (int i = 0; i < graph->nodes.count; i++) {
        const OnnxNode *node = graph->nodes.items[i];
        OnnxMeaning meaning = onnx_find_meaning(survey->im, node, opset);
        if (meaning.function)
            size += survey_function(survey, meaning.function, opset);
        else if (!meaning.rule && !meaning.custom)
            add_missing(survey, node, opset);
        else if (meaning.rule && !survey->im->tensors.source->was_accepted)
            check_attributes(survey->im, node, opset);
        for (int j = 0; j < node->attributes.count; j++)
            if (node->attributes.items[j].graph)
                size += survey_graph(survey, node->attributes.items[j].graph, opset);
    }
    if (size > ONNX_MAX_NODES)
        fail(KILN_UNSUPPORTED, "the model's functions expand to more than %d nodes, which is Kiln's limit",
             ONNX_MAX_NODES);
    survey->depth--;
    return size;
}

static _Noreturn void fail_missing(const OperatorSurvey *survey) {
    Text text = text_create(survey->im->arena);
    int count = survey->missing.count;
    text_format(&text, "the model uses %d unsupported operator%s:", count, count == 1 ? "" : "s");
    for (int i = 0; i < count && i < MAX_LISTED_OPERATORS; i++) {
        const Missing *missing = survey->missing.items[i];
        text_format(&text, "\n  %.200s, in node%s", missing->name, missing->count == 1 ? "" : "s");
        for (int j = 0; j < missing->count && j < MAX_NAMED_NODES; j++)
            text_format(&text, "%s \"%.200s\"", j ? "," : "", missing->nodes[j]);
        if (missing->count > MAX_NAMED_NODES)
            text_format(&text, " and %d more", missing->count - MAX_NAMED_NODES);
        if (missing->reason)
            text_format(&text, " (%s)", missing->reason);
    }
    if (count > MAX_LISTED_OPERATORS)
        text_format(&text, "\n  and %d more", count - MAX_LISTED_OPERATORS);
    fail(KILN_UNSUPPORTED, "%s", text.data);
}

void onnx_index_operators(Import *im, const OnnxModel *onnx) {
    index_rules(im);
    im->functions = table_create(im->arena);
    for (int i = 0; i < onnx->functions.count; i++) {
        OnnxFunction *function = onnx->functions.items[i];
        Key key = function_key(function->domain, function->name, function->overload);
        table_put(im->functions, key_data(&key), key_size(&key), function);
        key_end(&key);
    }
}

void onnx_check_operators(Import *im, const OnnxModel *onnx) {
    check_opset(onnx->opset);
    if (onnx->opset > ONNX_NEWEST_OPSET)
        log_message(im->model->log, KILN_LOG_WARNING,
                    "the model has opset %lld, which is newer than Kiln; its operators are read as in opset %d",
                    (long long)onnx->opset, ONNX_NEWEST_OPSET);
    OperatorSurvey survey = {.im = im, .seen = table_create(im->arena), .function_sizes = table_create(im->arena)};
    survey_graph(&survey, onnx->graph, onnx->opset);
    if (survey.missing.count > 0 && !onnx->states_opsets)
        fail(KILN_BAD_MODEL, "the model does not state its opset; the file may be truncated");
    if (survey.missing.count > 0)
        fail_missing(&survey);
}
