/* One token to one value: what every parser shares. */
#ifndef NNDUMP_TOKEN_H
#define NNDUMP_TOKEN_H

#include <string.h>

#include "codec.h"
#include "powers.h"

/* Any token, on any processor. These return false for one that is not a value. */
bool read_float(const char *token, size_t length, float *value);
bool read_integer(const char *token, size_t length, int64_t *value);

/* digits * 10^exponent for at most 15 digits, or false where one multiplication cannot settle the rounding. */
static inline bool scale_quickly(uint64_t digits, int exponent, bool negative, float *value) {
    if (exponent < -37 || exponent > 22) /* The result might not be a normal float. */
        return false;
    double wide = (double)(int64_t)digits * power_of_ten(exponent);
    uint64_t bits;
    memcpy(&bits, &wide, sizeof bits);
    /* `wide` is within two units of the truth, and a float drops its last 29 bits. Near their midpoint, give up. */
    if (((bits - 0x10000000 + 4) & 0x1FFFFFFF) <= 8)
        return false;
    bits |= (uint64_t)negative << 63;
    memcpy(&wide, &bits, sizeof bits);
    *value = (float)wide;
    return true;
}

/* False if the type cannot hold the value. */
static inline bool store_integer(void *data, Type type, size_t index, int64_t value) {
    switch (type) {
    case UINT8:
        return (((uint8_t *)data)[index] = (uint8_t)value) == value;
    case INT8:
        return (((int8_t *)data)[index] = (int8_t)value) == value;
    case INT16:
        return (((int16_t *)data)[index] = (int16_t)value) == value;
    case INT32:
        return (((int32_t *)data)[index] = (int32_t)value) == value;
    default:
        ((int64_t *)data)[index] = value;
        return true;
    }
}

static inline bool store_token(void *data, Type type, size_t index, const char *token, size_t length) {
    int64_t value;
    if (type == FLOAT32)
        return read_float(token, length, (float *)data + index);
    return read_integer(token, length, &value) && store_integer(data, type, index, value);
}

static inline bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }

#endif
