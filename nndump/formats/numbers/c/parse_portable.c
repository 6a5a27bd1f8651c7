/* The parser for any processor: one byte at a time. */
#include "token.h"

static bool is_separator(char byte) {
    static const bool SEPARATORS[256] = {
        [' '] = 1, ['\t'] = 1, ['\r'] = 1, ['\n'] = 1, [','] = 1, ['['] = 1, [']'] = 1};
    return SEPARATORS[(unsigned char)byte];
}

static size_t count(const char *text, size_t length) {
    size_t tokens = length && !is_separator(text[0]);
    for (size_t at = 1; at < length; at++)
        tokens += is_separator(text[at - 1]) > is_separator(text[at]);
    return tokens;
}

static ptrdiff_t parse(const char *text, size_t length, Array out) {
    for (size_t index = 0, at = 0; index < out.size; index++) {
        while (at < length && is_separator(text[at]))
            at++;
        if (at == length)
            break;
        size_t start = at;
        while (at < length && !is_separator(text[at]))
            at++;
        if (!store_token(out.data, out.type, index, text + start, at - start))
            return (ptrdiff_t)start;
    }
    return NO_BAD_TOKEN;
}

const Parser PORTABLE_PARSER = {"portable", count, parse};

#if !defined(HAVE_AVX2) && !defined(HAVE_NEON)
const Parser *fastest_parser(void) { return &PORTABLE_PARSER; }
#endif
