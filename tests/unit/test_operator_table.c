// Checks the table of operators, and prints it for docs/operators.md. tests/onnx/test_onnx_docs.py compares the two.
#include "check.h"
#include "onnx/operators.h"

#define FAMILY_ADDRESS(name) &onnx_##name,
static const OnnxFamily *const families[] = {ONNX_FAMILIES(FAMILY_ADDRESS)};

// Prints a family's operators as one sentence, each with its first opset where that is not the oldest.
static void print_names(const OnnxFamily *family) {
    for (const OnnxRule *row = family->rules; row < family->rules + family->count; row++) {
        CHECK(row->lower && row->inputs.min <= row->inputs.max && row->since <= ONNX_NEWEST_OPSET);
        if (row > family->rules && !strcmp(row[-1].name, row->name)) {
            CHECK(row[-1].since < row->since);
            continue;
        }
        printf("%s%s", row > family->rules ? ", " : "", row->name);
        if (!family->domain && row->since > ONNX_OLDEST_OPSET)
            printf(" (%d)", (int)row->since);
    }
    printf(".\n");
}

static void print_notes(const OnnxFamily *family) {
    const char *gap = "\n";
    for (const OnnxRule *row = family->rules; row < family->rules + family->count; row++)
        if (row->note) {
            printf("%s- %s: %s\n", gap, row->name, row->note);
            gap = "";
        }
}

int main(void) {
    for (int i = 0; i < COUNT(families); i++) {
        const OnnxFamily *family = families[i];
        printf("\n### %s\n\n", family->title);
        if (family->domain && !strcmp(family->domain, ANY_DOMAIN))
            printf("In any domain: ");
        else if (family->domain && *family->domain)
            printf("In the domain `%s`: ", family->domain);
        print_names(family);
        print_notes(family);
    }
    return 0;
}
