#include "cli/flags.h"

#include "cli/console.h"
#include "cli/ledger.h"

#include <stdio.h>

enum { HELP_COLUMN = 30 };

static void print_help(const Command *command) {
    printf("Usage: kiln %s %s%s[options]\n\n%s.\n\nOptions:\n", command->name, command->operands,
           *command->operands ? " " : "", command->summary);
    for (int list = 0; list < COUNT(command->flags) && command->flags[list]; list++)
        for (const Flag *flag = command->flags[list]; flag->names; flag++) {
            if (!flag->help)
                continue;
            const char *label = join(split(flag->names, " "), ", ");
            if (flag->value)
                label = formatted("%s%c%s", label, command->values_follow_equals ? '=' : ' ', flag->value);
            if (strlen(label) > HELP_COLUMN)
                printf("  %s\n  %*s  %s\n", label, HELP_COLUMN, "", flag->help);
            else
                printf("  %-*s  %s\n", HELP_COLUMN, label, flag->help);
        }
}

const Flag *find_flag(const Flag *flags, const char *spelling) {
    for (; flags->names; flags++)
        if (find_word(split(flags->names, " "), spelling) >= 0)
            return flags;
    return NULL;
}

// Other tools have a flag for each precision, and other names for a few more.
static const char *own_spelling(const char *spelling, Words known) {
    static const char *const others[][2] = {
        {"--fp32", "--precision fp32"}, {"--tf32", "--precision tf32"}, {"--fp16", "--precision fp16"},
        {"--half", "--precision fp16"}, {"--bf16", "--precision bf16"}, {"--int8", "--precision int8"},
        {"--fp8", "--precision fp8"},   {"--saveEngine", "-o FILE"},    {"--calib", "--calibration-cache FILE"},
    };
    for (int i = 0; i < COUNT(others); i++)
        if (equal(spelling, others[i][0]) && find_word(known, split(others[i][1], " ").items[0]) >= 0)
            return formatted("; did you mean \"%s\"?", others[i][1]);
    return suggestion(spelling, known);
}

static const Flag *expect_flag(const Command *command, const char *spelling) {
    Words known = {0};
    for (int list = 0; list < COUNT(command->flags) && command->flags[list]; list++) {
        const Flag *found = find_flag(command->flags[list], spelling);
        if (found)
            return found;
        for (const Flag *flag = command->flags[list]; flag->names; flag++)
            PUSH(known, flag->names);
    }
    const char *hint = own_spelling(spelling, split(join(known, " "), " "));
    die_of_usage("Unknown option: %s%s", spelling, *hint ? hint : formatted("; see kiln %s --help", command->name));
}

static bool is_flag(const char *word) { return word[0] == '-' && word[1] && !strchr("0123456789.", word[1]); }

Arguments parse_arguments(const Command *command, Words words) {
    if (find_word(words, "--help") >= 0 || find_word(words, "-h") >= 0) {
        print_help(command);
        finish(EXIT_SUCCESS);
    }
    if (command->begin)
        command->begin(words);
    Arguments arguments = {0};
    bool flags_ended = false;
    for (int i = 0; i < words.count; i++) {
        const char *word = words.items[i];
        if (!flags_ended && equal(word, "--")) {
            flags_ended = true;
            continue;
        }
        if (flags_ended || !is_flag(word)) {
            PUSH(arguments.operands, word);
            continue;
        }
        const char *equals = strchrnul(word, '='), *spelling = copy_text(word, equals);
        const Flag *flag = expect_flag(command, spelling);
        Words values = {0};
        if (*equals && !flag->value && !command->values_follow_equals)
            die_of_usage("%s takes no value", spelling);
        if (*equals || !flag->value)
            PUSH(values, flag->value ? equals + 1 : "");
        while (!command->values_follow_equals && i + 1 < words.count && !is_flag(words.items[i + 1]) &&
               (!values.count || (flag->value && ends_with(flag->value, "..."))))
            PUSH(values, words.items[++i]);
        if (!values.count)
            die_of_usage("%s needs a value: %s%c%s", spelling, spelling, command->values_follow_equals ? '=' : ' ',
                         flag->value);
        const char *space = strrchr(flag->names, ' ');
        PUSH(arguments.flags, ((Argument){space ? space + 1 : flag->names, spelling, join(values, "\n")}));
    }
    return arguments;
}

Words flag_values(const Arguments *arguments, const char *flag) {
    Words values = {0};
    for (int i = 0; i < arguments->flags.count; i++)
        if (equal(arguments->flags.items[i].flag, flag))
            PUSH(values, arguments->flags.items[i].value);
    return values;
}

const char *flag_value(const Arguments *arguments, const char *flag) {
    Words values = flag_values(arguments, flag);
    return values.count ? values.items[values.count - 1] : NULL;
}

double flag_number(const Arguments *arguments, const char *flag, double least, double fallback) {
    const char *text = flag_value(arguments, flag);
    return text ? parse_real(text, flag, least) : fallback;
}

int flag_integer(const Arguments *arguments, const char *flag, int least, int fallback) {
    const char *text = flag_value(arguments, flag);
    return text ? parse_integer(text, flag, least) : fallback;
}

void ledger_add_output_flags(const Arguments *arguments, const char *flags) {
    Words names = split(flags, " ");
    for (int i = 0; i < names.count; i++)
        ledger_add_output(flag_value(arguments, names.items[i]));
}

const char *only_operand(const Arguments *arguments, const char *what) {
    if (arguments->operands.count == 0)
        die_of_usage("%s is needed", what);
    if (arguments->operands.count > 1)
        die_of_usage("unexpected argument \"%s\"", arguments->operands.items[1]);
    return arguments->operands.items[0];
}
