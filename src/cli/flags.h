// Command-line flags, and the help that lists them.
#pragma once

#include "cli/values.h"

typedef struct {
    const char *names; // with spaces between the spellings; arguments are looked up by the last
    const char *value; // the value's name in the help, or NULL for a switch; "..." at its end takes several words
    const char *help;  // NULL leaves the flag out of the help
} Flag;

typedef struct {
    const char *flag, *spelling;
    const char *value; // "" for a switch; several words have newlines between them
} Argument;

typedef struct {
    VEC(Argument) flags; // in the order typed
    Words operands;
} Arguments;

typedef struct {
    const char *name, *operands, *summary;
    const Flag *flags[5]; // each list ends with a zeroed flag
    void (*run)(const Arguments *arguments);
    void (*begin)(Words words); // if not NULL, is called before the flags are read
    bool values_follow_equals;  // as in trtexec: never in the next word, and a switch may have one
} Command;

// Prints the help and ends the process if that is asked for.
Arguments parse_arguments(const Command *command, Words words);
// The flag of this spelling in a list, or NULL.
const Flag *find_flag(const Flag *flags, const char *spelling);

// The last value given, or NULL.
const char *flag_value(const Arguments *arguments, const char *flag);
Words flag_values(const Arguments *arguments, const char *flag);
double flag_number(const Arguments *arguments, const char *flag, double least, double fallback);
int flag_integer(const Arguments *arguments, const char *flag, int least, int fallback);
// Enters the file that each of these flags names in the ledger. Spaces part the flags.
void ledger_add_output_flags(const Arguments *arguments, const char *flags);
const char *only_operand(const Arguments *arguments, const char *what);
