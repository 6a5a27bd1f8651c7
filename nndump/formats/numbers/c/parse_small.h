/* The vector parser's path for integers from -255 to 255, as in quantized tensors. Such tokens are too short to take
 * one at a time. So every byte gets the value of the token that would end before it, and the real ends are kept. */

#define LOOK_BEHIND 4

HOT Bytes load(const char *at) {
    Bytes bytes;
    memcpy(&bytes, at, sizeof bytes);
    return bytes;
}

#define WHERE(condition) ((Bytes)(condition)) /* 255 in the lanes where it holds, and 0 in the others. */

/* Returns the lanes that come after anything but separators and small integers. */
HOT Bytes small_values(const char *at, uint8_t *sizes, int8_t *signs) {
    Bytes last = load(at - 1), second = load(at - 2), third = load(at - 3), fourth = load(at - 4);
    Bytes one_digit = WHERE(last - '0' <= 9);
    Bytes two_digits = one_digit & WHERE(second - '0' <= 9), three_digits = two_digits & WHERE(third - '0' <= 9);
    Bytes below_hundred = (one_digit & (last - '0')) + (two_digits & (second - '0')) * 10;
    Bytes hundreds = three_digits & (third - '0'), size = hundreds * 100 + below_hundred;
    Bytes negative = WHERE(second == '-') | (two_digits & WHERE(third == '-')) | (three_digits & WHERE(fourth == '-'));
    memcpy(sizes, &size, sizeof size);
    memcpy(signs, &negative, sizeof negative);

    Bytes good_sign = WHERE(last == '-') & separator_lanes(second) & WHERE(load(at) - '1' <= 8);
    Bytes too_big = WHERE(hundreds > 2) | (WHERE(hundreds == 2) & WHERE(below_hundred > 55));
    return ~(one_digit | good_sign | separator_lanes(last)) | too_big | (three_digits & WHERE(fourth - '0' <= 9));
}

HOT bool any_lane(Bytes lanes) {
    uint64_t words[sizeof lanes / 8], all = 0;
    memcpy(words, &lanes, sizeof lanes);
    for (size_t index = 0; index < sizeof lanes / 8; index++)
        all |= words[index];
    return all;
}

/* False unless all of the text is such integers, and they fit in `out`. The general path must then start again. */
HOT bool parse_small_integers(Type type, const char *text, size_t length, Array out) {
    size_t index = 0;
    uint64_t carry = 0;
    for (size_t at = 0; at <= length; at += BLOCK) {
        char padded[LOOK_BEHIND + BLOCK];
        const char *block = text + at;
        if (!LIKELY(at && at + BLOCK <= length)) {
            size_t before = at ? LOOK_BEHIND : 0, left = length - at < BLOCK ? length - at : BLOCK;
            memset(padded, ' ', sizeof padded);
            memcpy(padded + LOOK_BEHIND - before, block - before, before + left);
            block = padded + LOOK_BEHIND;
        }
        uint8_t sizes[BLOCK];
        int8_t signs[BLOCK];
        Bytes odd = {0};
        for (size_t lane = 0; lane < BLOCK; lane += sizeof(Bytes))
            odd |= small_values(block + lane, sizes + lane, signs + lane);
        uint64_t inside = token_bytes(block), ends = ~inside & (inside << 1 | carry);
        carry = inside >> 63;
        if (any_lane(odd) || (size_t)__builtin_popcountll(ends) > out.size - index)
            return false;
        for (; ends; ends &= ends - 1) {
            int end = __builtin_ctzll(ends);
            if (!store_integer(out.data, type, index++, (sizes[end] ^ signs[end]) - signs[end]))
                return false;
        }
    }
    return true;
}
