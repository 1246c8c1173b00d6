// Command-line flags, and the values that people type in them.
#pragma once

#include "support.h"

#include <kiln/kiln.h>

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
    LIST(Argument) flags; // in the order typed
    Words operands;
} Arguments;

typedef struct {
    const char *name, *operands, *summary;
    const Flag *flags[4]; // each list ends with a zeroed flag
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
// Fails before any long work if a file that one of these flags names could not be written. Spaces part the flags.
void expect_flags_writable(const Arguments *arguments, const char *flags);
const char *only_operand(const Arguments *arguments, const char *what);

// `what` names the flag for the message about a malformed value.
double parse_number(const char *text, const char *what, double least);
int parse_integer(const char *text, const char *what, int least);
// A number of bytes, in `unit`s unless it ends in B, K, M or G.
double parse_bytes(const char *text, const char *what, double unit);
// Takes NumPy's names and TensorRT's, such as float16 and fp16.
kiln_dtype parse_dtype(const char *text, const char *what);

typedef struct {
    int rank;
    int64_t sizes[KILN_MAX_RANK];
} Shape;

// Takes 1x3x224x224, 1,3,224,224 and [1, 3, 224, 224]; rank 0 is "scalar", [] or nothing.
Shape parse_shape(const char *text, const char *what);
// Such as 1x3x224x224, with ? for a dynamic size.
const char *shape_text(Shape shape);

typedef struct {
    const char *name, *value;
} Named;

// Splits NAME=VALUE at the last `separator`, or after the name if that is in quotes.
Named parse_named(const char *text, char separator, const char *what);
