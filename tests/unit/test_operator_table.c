// Checks the table of operators, and prints it for docs/operators.md. tests/onnx/test_onnx_docs.py compares the two.
#include "check.h"
#include "onnx/operators.h"

#define FAMILY_ADDRESS(name) &onnx_##name,
static const OnnxFamily *const families[] = {ONNX_FAMILIES(FAMILY_ADDRESS)};

// Prints the operator whose rows start at `first`, and returns where they end.
static const OnnxRule *print_operator(const OnnxFamily *family, const OnnxRule *first) {
    const OnnxRule *row = first;
    const char *note = "";
    for (; row < family->rules + family->count && strcmp(row->name, first->name) == 0; row++) {
        CHECK(row->lower && row->inputs.min <= row->inputs.max && row->since <= ONNX_NEWEST_OPSET);
        CHECK(row == first || row[-1].since < row->since);
        note = row->note ? row->note : note;
    }
    if (family->domain)
        printf("| %s | %s |\n", first->name, note);
    else
        printf("| %s | %d | %s |\n", first->name, (int)max_i64(first->since, ONNX_OLDEST_OPSET), note);
    return row;
}

int main(void) {
    for (int i = 0; i < COUNT(families); i++) {
        const OnnxFamily *family = families[i];
        printf("\n### %s\n\n", family->title);
        if (family->domain && !strcmp(family->domain, ANY_DOMAIN))
            printf("In any domain.\n\n");
        else if (family->domain && *family->domain)
            printf("In the domain `%s`.\n\n", family->domain);
        printf(family->domain ? "| Operator | Notes |\n| --- | --- |\n"
                              : "| Operator | From opset | Notes |\n| --- | --- | --- |\n");
        for (const OnnxRule *row = family->rules; row < family->rules + family->count;)
            row = print_operator(family, row);
    }
    return 0;
}
