// Builds the digits model and reads one digit.
//   cc classify.c $(pkg-config --cflags --libs kiln) -o classify && ./classify digits/digits.onnx
#include <kiln/kiln.h>

#include <stdio.h>
#include <stdlib.h>

static const char *const drawing[8] = {
    " ###### ", //
    "     ## ", //
    "    ##  ", //
    "  ##### ", //
    "   ##   ", //
    "   ##   ", //
    "  ##    ", //
    "  ##    ", //
};

static void check(kiln_status status) {
    if (!status)
        return;
    fprintf(stderr, "%s\n", kiln_status_message(status));
    kiln_status_free(status);
    exit(EXIT_FAILURE);
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "Usage: %s MODEL_OR_ENGINE\n", argv[0]);
        return EXIT_FAILURE;
    }
    float image[8][8];
    for (int row = 0; row < 8; row++)
        for (int column = 0; column < 8; column++)
            image[row][column] = drawing[row][column] == '#' ? 16 : 0;

    kiln_engine *engine;
    kiln_context *context;
    int64_t digit;
    check(kiln_engine_load(argv[1], NULL, &engine));
    check(kiln_context_create(engine, &context));
    check(kiln_context_set_shape(context, "image", 3, (int64_t[]){1, 8, 8}));
    check(kiln_context_bind(context, "image", image, sizeof image, KILN_MEMORY_HOST));
    check(kiln_context_bind(context, "digit", &digit, sizeof digit, KILN_MEMORY_HOST));
    check(kiln_context_run(context));
    printf("It is a %d, says %s.\n", (int)digit, kiln_engine_device(engine));

    kiln_context_destroy(context);
    kiln_engine_destroy(engine);
    return EXIT_SUCCESS;
}
