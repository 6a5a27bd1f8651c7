/* The grammar of a number. Vector parsers take the common shapes themselves, and leave the rest to this file. */
#include "token.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define QUICK_DIGITS 15
#define HUGE_EXPONENT 100000

static const char *after_sign(const char *at, const char *end) { return at + (at < end && (*at == '-' || *at == '+')); }

static bool is_word(const char *at, const char *end, const char *word) {
    for (; at < end && *word; at++, word++)
        if ((*at | 0x20) != *word)
            return false;
    return at == end && !*word;
}

static bool read_word(const char *at, const char *end, bool negative, float *value) {
    bool infinite = is_word(at, end, "inf") || is_word(at, end, "infinity");
    *value = copysignf(infinite ? INFINITY : NAN, negative ? -1.0f : 1.0f);
    return infinite || is_word(at, end, "nan");
}

/* What follows the `e`. It saturates, far past where the result is zero or infinity. */
static bool read_exponent(const char *start, const char *end, int *exponent) {
    const char *at = after_sign(start, end);
    int size = 0;
    if (at == end)
        return false;
    for (; at < end && is_digit(*at); at++)
        size = size < HUGE_EXPONENT ? size * 10 + (*at - '0') : size;
    *exponent = *start == '-' ? -size : size;
    return at == end;
}

bool read_float(const char *token, size_t length, float *value) {
    if (length > MAX_TOKEN)
        return false;
    const char *end = token + length, *start = after_sign(token, end), *at;
    bool negative = *token == '-', after_point = false;
    char digits[MAX_TOKEN + 16];
    int count = 0, decimals = 0, exponent = 0;
    uint64_t number = 0;

    for (at = start; at < end; at++) {
        if (is_digit(*at)) {
            digits[count++] = *at;
            number = number * 10 + (uint64_t)(*at - '0');
            decimals += after_point;
        } else if (*at == '.' && !after_point) {
            after_point = true;
        } else {
            break;
        }
    }
    if (!count)
        return read_word(start, end, negative, value);
    if (at < end && !((*at | 0x20) == 'e' && read_exponent(at + 1, end, &exponent)))
        return false;
    if (count <= QUICK_DIGITS && scale_quickly(number, exponent - decimals, negative, value))
        return true;
    /* With the point taken out, the locale has no say in how strtof reads it. */
    snprintf(digits + count, sizeof digits - (size_t)count, "e%d", exponent - decimals);
    *value = copysignf(strtof(digits, NULL), negative ? -1.0f : 1.0f);
    return true;
}

bool read_integer(const char *token, size_t length, int64_t *value) {
    const char *end = token + length, *at = after_sign(token, end);
    bool negative = *token == '-';
    uint64_t size = 0, most = (uint64_t)INT64_MAX + negative;
    /* Only a float prints as -0. */
    if (length > MAX_TOKEN || at == end || (negative && *at == '0'))
        return false;
    for (; at < end; at++) {
        if (!is_digit(*at) || size > (most - (uint64_t)(*at - '0')) / 10)
            return false;
        size = size * 10 + (uint64_t)(*at - '0');
    }
    *value = (int64_t)(negative ? 0 - size : size);
    return true;
}
