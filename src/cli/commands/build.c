// kiln build
#include "cli/commands/commands.h"
#include "cli/console.h"
#include "cli/engines.h"
#include "cli/files.h"
#include "cli/pictures.h"

#include <kiln/precision.h>
#include <stdio.h>

static const Flag flags[] = {
    {"-o --output", "FILE", "the engine file to write"},
    {"--save-calibration-cache", "FILE", "write the ranges that calibration found, in TensorRT's format"},
    {0},
};

static void save_calibration_cache(const kiln_engine *engine, const char *path) {
    const char *text;
    check(kiln_engine_calibration_cache(engine, &text));
    write_text(path, text);
}

static void build(const Arguments *arguments) {
    only_operand(arguments, "a model");
    const char *output = flag_value(arguments, "--output");
    if (!output)
        die_of_usage("the engine file must be named: -o FILE");
    ledger_add_output_flags(arguments, "--output --save-calibration-cache");

    double began = now_ms();
    kiln_engine *engine = engine_from_flags(arguments);
    if (flag_value(arguments, "--save-calibration-cache"))
        save_calibration_cache(engine, flag_value(arguments, "--save-calibration-cache"));
    check(kiln_engine_save(engine, output));
    const kiln_engine_info *info = describe(engine);
    printf("Built %s for %s in %.2f s: %d layer%s, %s, %s of activations\n", printable(output), info->description,
           (now_ms() - began) / 1e3, info->layer_count, info->layer_count == 1 ? "" : "s", info->precision,
           size_text((uint64_t)info->activation_bytes).text);
}

const Command build_command = {"build",
                               "MODEL -o ENGINE",
                               "Compile a model into an engine tuned for one device",
                               {flags, picture_flags, engine_flags},
                               build};
