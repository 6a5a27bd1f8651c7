/* Values to the text that printf gives for %g and %d. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "codec.h"
#include "powers.h"

#define DIGITS 6
#define BATCH 256

/* digits * 10^(exponent - 5), with digits from 100000 to 999999. */
typedef struct {
    uint32_t digits;
    int exponent;
} Decimal;

/* Only the digits are taken from printf, so the locale's decimal point does not matter. */
static Decimal round_slowly(double size) {
    char text[32], *at = text;
    Decimal result = {0, 0};
    snprintf(text, sizeof text, "%.5e", size);
    for (; *at != 'e'; at++)
        if (*at >= '0' && *at <= '9')
            result.digits = result.digits * 10 + (uint32_t)(*at - '0');
    result.exponent = atoi(at + 1);
    return result;
}

/* `size` is a positive, finite float32. */
static Decimal round_to_digits(double size) {
    uint64_t bits;
    memcpy(&bits, &size, sizeof bits);
    int exponent = (((int)(bits >> 52) - 1023) * 1233 + (64 << 12)) / 4096 - 64; /* 1233 / 4096 is log10(2). */
    exponent += size >= power_of_ten(exponent + 1);
    int shift = DIGITS - 1 - exponent;
    double scaled = size * power_of_ten(shift);
    uint32_t digits = (uint32_t)scaled;
    double beyond_half = scaled - digits - 0.5;
    if (fabs(beyond_half) < 1e-6) {
        if (shift < 0 || shift > 12) /* In between, the product is exact, so a tie is a real one and goes to even. */
            return round_slowly(size);
        digits += beyond_half == 0 && digits % 2;
    }
    digits += beyond_half > 0;
    return digits == 1000000 ? (Decimal){100000, exponent + 1} : (Decimal){digits, exponent};
}

/* Up to eight characters in the bytes of a word, the first lowest. */
typedef struct {
    uint64_t bytes;
    unsigned length;
} Word;

#define WORD(a, b, c, d, length) ((Word){(a) | (uint64_t)(b) << 8 | (uint64_t)(c) << 16 | (uint64_t)(d) << 24, length})

static uint64_t first_bytes(uint64_t bytes, unsigned length) { return bytes & ((UINT64_C(1) << 8 * length) - 1); }

/* Writes eight bytes whatever the length, which compilers make one store. */
static char *put_word(char *at, Word word) {
    uint64_t w = word.bytes;
    const unsigned char bytes[] = {w, w >> 8, w >> 16, w >> 24, w >> 32, w >> 40, w >> 48, w >> 56};
    memcpy(at, bytes, sizeof bytes);
    return at + word.length;
}

/* The six digits, with a point after the first `whole` of them unless that is 0, and no zeros at the end of a fraction.
 */
static inline Word digit_word(uint32_t number, unsigned whole) {
    uint64_t pairs = number / 10000 | (uint64_t)(number / 100 % 100) << 16 | (uint64_t)(number % 100) << 32;
    uint64_t tens = (pairs * 103 >> 10) & 0x000F000F000F; /* Divides all three pairs by ten. */
    uint64_t values = tens | (pairs - tens * 10) << 8, digits = values | 0x303030303030;
    unsigned kept = DIGITS - !(values >> 40);
    if (!(values >> 32))
        while (!(values >> 8 * (kept - 1)))
            kept--;
    if (kept <= whole)
        return (Word){digits, whole};
    /* Values above and below 1 come in no order, so this does not branch on which it is. */
    unsigned has_point = whole != 0;
    uint64_t fraction = (digits >> 8 * whole << 8 * has_point) | '.' * has_point;
    return (Word){first_bytes(digits, whole) | fraction << 8 * whole, kept + has_point};
}

static void spell_float(float value, Decimal decimal, Word words[2]) {
    unsigned negative = signbit(value) != 0;
    Word head = {0, 0};
    if (value == 0) {
        words[1] = WORD('0', 0, 0, 0, 1);
    } else if (!isfinite(value)) {
        words[1] = isnan(value) ? WORD('n', 'a', 'n', 0, 3) : WORD('i', 'n', 'f', 0, 3);
    } else {
        int exponent = decimal.exponent;
        if (exponent < -4 || exponent >= DIGITS) {
            head = digit_word(decimal.digits, 1);
            words[1] = WORD('e', exponent < 0 ? '-' : '+', '0' + abs(exponent) / 10, '0' + abs(exponent) % 10, 4);
        } else {
            static const uint8_t LEAD[] = {5, 4, 3, 2, 0, 0, 0, 0, 0, 0}, WHOLE[] = {0, 0, 0, 0, 1, 2, 3, 4, 5, 6};
            head = (Word){0x3030302E30, LEAD[exponent + 4]}; /* The start of 0.000 */
            words[1] = digit_word(decimal.digits, WHOLE[exponent + 4]);
        }
    }
    words[0] = (Word){head.bytes << 8 * negative | '-' * negative, head.length + negative};
}

/* In separate passes: the steps for one value form a long chain, and short loops let the processor overlap many. */
static void spell_floats(const float *values, size_t count, Word words[][2]) {
    Decimal decimals[BATCH];
    for (size_t index = 0; index < count; index++) {
        float size = fabsf(values[index]);
        decimals[index] = round_to_digits(size != 0 && isfinite(size) ? size : 1);
    }
    for (size_t index = 0; index < count; index++)
        spell_float(values[index], decimals[index], words[index]);
}

static char *put_integer(char *at, int64_t value) {
    uint64_t size = value < 0 ? 0 - (uint64_t)value : (uint64_t)value;
    *at = '-';
    at += value < 0;
    char *end = at + 1;
    for (uint64_t rest = size; rest >= 10; rest /= 10)
        end++;
    for (char *place = end; place > at; size /= 10)
        *--place = (char)('0' + size % 10);
    return end;
}

static int64_t integer_at(Array values, size_t index) {
    switch (values.type) {
    case UINT8:
        return ((const uint8_t *)values.data)[index];
    case INT8:
        return ((const int8_t *)values.data)[index];
    case INT16:
        return ((const int16_t *)values.data)[index];
    case INT32:
        return ((const int32_t *)values.data)[index];
    default:
        return ((const int64_t *)values.data)[index];
    }
}

size_t format_values(Array values, char separator, size_t row, size_t column, char *text) {
    char *at = text;
    for (size_t start = 0; start < values.size; start += BATCH) {
        size_t count = values.size - start < BATCH ? values.size - start : BATCH;
        Word words[BATCH][2];
        if (values.type == FLOAT32)
            spell_floats((const float *)values.data + start, count, words);
        for (size_t index = 0; index < count; index++) {
            at = values.type == FLOAT32 ? put_word(put_word(at, words[index][0]), words[index][1])
                                        : put_integer(at, integer_at(values, start + index));
            *at++ = separator;
            if (++column == row) {
                *at++ = '\n';
                column = 0;
            }
        }
    }
    return (size_t)(at - text);
}
