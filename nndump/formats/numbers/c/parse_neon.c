/* The vector parser's primitives for arm64, where every processor has NEON. */
#include "codec.h"

#ifdef HAVE_NEON
#include <arm_neon.h>

#include "shuffles.h"

#define VECTOR

typedef uint8x16_t Bytes;

/* NEON cannot gather one bit from each lane. So each keeps a bit of its own, and neighbours are added up. */
static inline uint8x16_t own_bits(uint8x16_t lanes) {
    return vandq_u8(lanes, (uint8x16_t){1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128});
}

static inline Bytes separator_lanes(Bytes bytes) {
    /* Looked up by the low four bits, each separator finds itself. `]` shares its slot with CR, so it has its own test.
     */
    const uint8x16_t table = {' ', 0, 0, 0, 0, 0, 0, 0, 0, '\t', '\n', '[', ',', '\r', 0, 0};
    uint8x16_t found = vceqq_u8(bytes, vqtbl1q_u8(table, vandq_u8(bytes, vdupq_n_u8(15))));
    return vorrq_u8(found, vceqq_u8(bytes, vdupq_n_u8(']')));
}

static inline uint8x16_t separators(const char *at) { return own_bits(separator_lanes(vld1q_u8((const uint8_t *)at))); }

static inline uint64_t token_bytes(const char *at) {
    uint8x16_t low = vpaddq_u8(separators(at), separators(at + 16));
    uint8x16_t high = vpaddq_u8(separators(at + 32), separators(at + 48));
    uint8x16_t sums = vpaddq_u8(low, high);
    return ~vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}

static inline uint8x16_t digit_values(const char *at) {
    return vsubq_u8(vld1q_u8((const uint8_t *)at), vdupq_n_u8('0'));
}

static inline unsigned to_mask(uint8x16_t lanes) {
    uint8x16_t bits = own_bits(lanes);
    return vaddv_u8(vget_low_u8(bits)) | (unsigned)vaddv_u8(vget_high_u8(bits)) << 8;
}

static inline unsigned non_digits(const char *at) { return to_mask(vcgtq_u8(digit_values(at), vdupq_n_u8(9))); }

static inline unsigned points(const char *at) {
    return to_mask(vceqq_u8(vld1q_u8((const uint8_t *)at), vdupq_n_u8('.')));
}

static inline uint64_t join_digits(const char *at, size_t length, size_t point) {
    uint8x16_t ones = vqtbl1q_u8(digit_values(at), vld1q_u8(SHUFFLES[length][point]));
    uint16x8_t twos = vpaddlq_u8(vmulq_u8(ones, vreinterpretq_u8_u16(vdupq_n_u16(1 << 8 | 10))));
    uint32x4_t fours = vpaddlq_u16(vmulq_u16(twos, vreinterpretq_u16_u32(vdupq_n_u32(1 << 16 | 100))));
    uint64x2_t eights = vpaddlq_u32(vmulq_u32(fours, (uint32x4_t){10000, 1, 10000, 1}));
    return vgetq_lane_u64(eights, 0) * 100000000 + vgetq_lane_u64(eights, 1);
}

#include "parse_vector.h"

const Parser *fastest_parser(void) {
    static const Parser parser = {"NEON", count, parse};
    return &parser;
}
#endif
