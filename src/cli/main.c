// The command `kiln`: finds the subcommand and runs it.
#include "cli/commands/commands.h"
#include "cli/console.h"
#include "cli/process.h"

#include <stdio.h>

// These live in the Python package, which parses their flags too.
static const Command generate_command = {"generate", .summary = "Generate text with a language model"};
static const Command serve_command = {"serve", .summary = "Serve an engine over HTTP, on Ray"};

static const Command *const commands[] = {&build_command,   &refit_command,   &run_command,       &bench_command,
                                          &inspect_command, &compare_command, &doctor_command,    &generate_command,
                                          &serve_command,   &trtexec_command, &polygraphy_command};

static void print_usage(FILE *file) {
    (void)fputs("Kiln compiles an ONNX model into an engine tuned for one device, and runs it.\n\n"
                "Usage: kiln COMMAND [options]\n\n",
                file);
    for (int i = 0; i < COUNT(commands); i++)
        (void)fprintf(file, "  %-11s %s\n", commands[i]->name, commands[i]->summary);
    (void)fputs("\n`kiln COMMAND --help` lists a command's options, and `kiln --version` gives the version.\n", file);
}

static const Command *expect_command(const char *name) {
    Words names = {0};
    for (int i = 0; i < COUNT(commands); i++) {
        if (equal(commands[i]->name, name))
            return commands[i];
        PUSH(names, commands[i]->name);
    }
    const char *hint = suggestion(name, names);
    die_of_usage("there is no command \"%s\"%s", name, *hint ? hint : "; see kiln --help");
}

static Words after_first(Words words) { return (Words){words.items + 1, words.count - 1}; }

static void run_command_line(int argc, char **argv) {
    command_arena = arena_create(NULL);
    remember_command_line(argv);
    Words words = command_line();
    if (argc > 0 && equal(basename(argv[0]), "trtexec"))
        words.items[0] = "trtexec";
    else
        words = after_first(words);

    if (words.count <= 0) {
        print_usage(stderr);
        finish(EXIT_USAGE);
    }
    if (equal(words.items[0], "--version")) {
        printf("kiln %s\n", kiln_version());
    } else if (find_word(split("-h --help help", " "), words.items[0]) >= 0) {
        print_usage(stdout);
    } else {
        const Command *command = expect_command(words.items[0]);
        if (command == &generate_command || command == &serve_command)
            become_python(words, command == &serve_command ? "ray" : "generate");
        Arguments arguments = parse_arguments(command, after_first(words));
        command->run(&arguments);
    }
}

int main(int argc, char **argv) {
    kiln_status status;
    CATCH(status, run_command_line(argc, argv));
    check(status);
    finish(EXIT_SUCCESS);
}
