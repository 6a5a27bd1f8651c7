/* The vector parser, written once over a few primitives. The file that includes this defines them; Bytes, a vector
 * of uint8_t; and VECTOR, the attributes of a function that may use them.
 *
 *   Bytes separator_lanes(Bytes bytes)       255 in each lane that is a separator
 *   uint64_t token_bytes(const char *at)     a bit for each of 64 bytes that is not a separator
 *   unsigned non_digits(const char *at)      a bit for each of 16 bytes that is not a digit
 *   unsigned points(const char *at)          a bit for each of 16 bytes that is a decimal point
 *   uint64_t join_digits(at, length, point)  the number in `length` bytes, leaving out the one at `point`
 */
#include "token.h"

#define BLOCK 64
#define SEGMENT 4096   /* Bytes whose token edges are listed at a time; the list stays in the first-level cache. */
#define QUICK_TOKEN 15 /* The longest run of digits and a point that one vector takes. */
#define LOOK_AHEAD 17  /* A sign and one vector. */

#define HOT static inline __attribute__((always_inline)) VECTOR
#define LIKELY(condition) __builtin_expect(!!(condition), 1)

#include "parse_small.h"

/* Past the end of the text, all is separators. */
HOT uint64_t token_bytes_at(const char *text, size_t length, size_t at) {
    if (LIKELY(at + BLOCK <= length))
        return token_bytes(text + at);
    char padded[BLOCK];
    memset(padded, ' ', BLOCK);
    memcpy(padded, text + at, length - at);
    return token_bytes(padded);
}

static VECTOR size_t count(const char *text, size_t length) {
    size_t tokens = 0;
    uint64_t carry = 0;
    for (size_t at = 0; at < length; at += BLOCK) {
        uint64_t inside = token_bytes_at(text, length, at);
        tokens += (size_t)__builtin_popcountll(inside & ~(inside << 1 | carry));
        carry = inside >> 63;
    }
    return tokens;
}

/* Appends the place of each set bit. It goes eight at a time, so that its branch is predictable, and may overshoot. */
HOT size_t *list_bits(size_t *places, size_t base, uint64_t bits) {
    size_t *end = places + __builtin_popcountll(bits);
    for (; places < end; places += 8) {
#pragma GCC unroll 8
        for (int step = 0; step < 8; step++, bits &= bits - 1)
            places[step] = base + (size_t)__builtin_ctzll(bits | 1ull << 63);
    }
    return end;
}

/* Digits with at most one point, times 10^exponent. Signs and points come in no order, so nothing branches on them. */
HOT bool read_decimal(const char *at, size_t length, int exponent, bool negative, float *value) {
    unsigned all = (1u << length) - 1, others = non_digits(at) & all, first_point = points(at) & all;
    first_point &= -first_point;
    if (others != first_point || others == all)
        return false;
    size_t point = (size_t)__builtin_ctz(first_point | 1u << length);
    exponent -= __builtin_popcount(all >> point >> 1);
    return scale_quickly(join_digits(at, length, point), exponent, negative, value);
}

/* Takes `-12.5` and `1.25e-07`, which is all that %g prints of a finite number. */
HOT bool read_float_quickly(const char *token, size_t length, float *value) {
    bool negative = *token == '-';
    const char *at = token + negative;
    length -= negative;
    if (length > QUICK_TOKEN)
        return false;
    if (LIKELY(read_decimal(at, length, 0, negative, value)))
        return true;
    if (length < 5)
        return false;
    const char *tail = at + length - 4;
    if (tail[0] != 'e' || (tail[1] != '-' && tail[1] != '+') || !is_digit(tail[2]) || !is_digit(tail[3]))
        return false;
    int exponent = (tail[2] - '0') * 10 + tail[3] - '0';
    return read_decimal(at, length - 4, tail[1] == '-' ? -exponent : exponent, negative, value);
}

HOT bool store_integer_quickly(void *data, Type type, size_t index, const char *token, size_t length) {
    int64_t negative = *token == '-';
    const char *at = token + negative;
    length -= (size_t)negative;
    if (length - 1 >= QUICK_TOKEN || non_digits(at) & ((1u << length) - 1) || !memcmp(token, "-0", 2))
        return false;
    return store_integer(data, type, index, (int64_t)join_digits(at, length, length) * (1 - 2 * negative));
}

HOT bool store(void *data, Type type, size_t index, const char *token, size_t length, bool may_look_ahead) {
    if (LIKELY(may_look_ahead && (type == FLOAT32 ? read_float_quickly(token, length, (float *)data + index)
                                                  : store_integer_quickly(data, type, index, token, length))))
        return true;
    return store_token(data, type, index, token, length);
}

HOT ptrdiff_t parse_as(Type type, const char *text, size_t length, Array out) {
    if (type != FLOAT32 && parse_small_integers(type, text, length, out))
        return NO_BAD_TOKEN;
    size_t edges[1 + SEGMENT + 8], *last = edges; /* Where tokens start and stop, in turn. */
    size_t index = 0, at = 0;
    uint64_t carry = 0;
    while (at <= length && index < out.size) {
        for (size_t stop = at + SEGMENT; at < stop && at <= length; at += BLOCK) {
            uint64_t inside = token_bytes_at(text, length, at);
            last = list_bits(last, at, inside ^ (inside << 1 | carry));
            carry = inside >> 63;
        }
        size_t *edge = edges;
        for (; edge + 1 < last && index < out.size; edge += 2, index++)
            if (!store(out.data, type, index, text + edge[0], edge[1] - edge[0], edge[0] + LOOK_AHEAD <= length))
                return (ptrdiff_t)edge[0];
        if (carry) /* A token goes on into the next segment. */
            edges[0] = last[-1];
        last = edges + carry;
    }
    return NO_BAD_TOKEN;
}

/* A loop for each type, so that none tests the type for every token. */
static VECTOR ptrdiff_t parse(const char *text, size_t length, Array out) {
    switch (out.type) {
    case FLOAT32:
        return parse_as(FLOAT32, text, length, out);
    case UINT8:
        return parse_as(UINT8, text, length, out);
    case INT8:
        return parse_as(INT8, text, length, out);
    case INT32:
        return parse_as(INT32, text, length, out);
    default:
        return parse_as(out.type, text, length, out);
    }
}
