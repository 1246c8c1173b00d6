#include "cli/values.h"

#include "cli/console.h"

#include <errno.h>
#include <limits.h>

double parse_real(const char *text, const char *what, double least) {
    char *end;
    double number = strtod(text, &end);
    if (end == text || *end || !isfinite(number) || number < least)
        die_of_usage("%s takes a number of at least %g, not \"%s\"", what, least, text);
    return number;
}

int parse_integer(const char *text, const char *what, int least) {
    char *end;
    long long number = strtoll(text, &end, 10);
    if (end == text || *end || number < least || number > INT_MAX)
        die_of_usage("%s takes a whole number of at least %d, not \"%s\"", what, least, text);
    return (int)number;
}

kiln_dtype parse_dtype(const char *text, const char *what) {
    const char *name = equal(text, "bf16")       ? "bfloat16"
                       : starts_with(text, "fp") ? formatted("float%s", text + 2)
                                                 : text;
    Words names = {0};
    for (kiln_dtype dtype = 0; dtype <= UINT8_MAX; dtype++) {
        if (!kiln_dtype_name(dtype))
            continue;
        if (equal(kiln_dtype_name(dtype), name))
            return dtype;
        PUSH(names, kiln_dtype_name(dtype));
    }
    die_of_usage("%s: there is no type \"%s\"%s", what, text, suggestion(name, names));
}

HostShape parse_shape(const char *text, const char *what) {
    HostShape shape = {0};
    const char *at = text + strspn(text, "[( ");
    while (!equal(text, "scalar") && at[strspn(at, "]) ")]) {
        char *end;
        errno = 0;
        long long size = strtoll(at, &end, 10);
        if (end == at || errno || size < 0 || shape.rank == KILN_MAX_RANK || !strchr("xX,]) ", *end) || equal(end, "x"))
            die_of_usage("%s: \"%s\" is not a shape such as 1x3x224x224", what, text);
        shape.sizes[shape.rank++] = size;
        at = end + strspn(end, " ");
        at += *at && strchr("xX,", *at);
    }
    return shape;
}

const char *host_shape_text(HostShape shape) {
    Words sizes = {0};
    for (int axis = 0; axis < shape.rank; axis++)
        PUSH(sizes, shape.sizes[axis] < 0 ? "?" : formatted("%lld", (long long)shape.sizes[axis]));
    return shape.rank ? join(sizes, "x") : "scalar";
}

Named parse_named(const char *text, char separator, const char *what) {
    const char *quote = *text == '\'' || *text == '"' ? strchr(text + 1, *text) : NULL;
    if (quote && quote[1] == separator)
        return (Named){copy_text(text + 1, quote), quote + 2};
    const char *at = strrchr(text, separator);
    if (!at || at == text)
        die_of_usage("%s takes NAME%cVALUE, not \"%s\"", what, separator, text);
    return (Named){copy_text(text, at), at + 1};
}
