/* The vector parser's primitives for x86-64. The processor is asked at run time, so one build runs on all of them. */
#include "codec.h"

#ifdef HAVE_AVX2
#include <immintrin.h>

#include "shuffles.h"

#define VECTOR __attribute__((target("avx2,bmi,bmi2,popcnt")))

typedef uint8_t Bytes __attribute__((vector_size(32)));

static inline VECTOR Bytes separator_lanes(Bytes bytes) {
    /* Looked up by the low four bits, each separator finds itself. `]` shares its slot with CR, so it has its own test.
     */
    const __m256i table =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(' ', 0, 0, 0, 0, 0, 0, 0, 0, '\t', '\n', '[', ',', '\r', 0, 0));
    return (Bytes)((bytes == (Bytes)_mm256_shuffle_epi8(table, (__m256i)bytes)) | (bytes == ']'));
}

static inline VECTOR uint32_t separators(const char *at) {
    return (uint32_t)_mm256_movemask_epi8((__m256i)separator_lanes((Bytes)_mm256_loadu_si256((const __m256i *)at)));
}

static inline VECTOR uint64_t token_bytes(const char *at) {
    return ~(separators(at) | (uint64_t)separators(at + 32) << 32);
}

static inline VECTOR __m128i digit_values(const char *at) {
    return _mm_sub_epi8(_mm_loadu_si128((const __m128i *)at), _mm_set1_epi8('0'));
}

static inline VECTOR unsigned non_digits(const char *at) {
    return (unsigned)_mm_movemask_epi8(_mm_adds_epu8(digit_values(at), _mm_set1_epi8(0x80 - 10)));
}

static inline VECTOR unsigned points(const char *at) {
    return (unsigned)_mm_movemask_epi8(_mm_cmpeq_epi8(_mm_loadu_si128((const __m128i *)at), _mm_set1_epi8('.')));
}

static inline VECTOR uint64_t join_digits(const char *at, size_t length, size_t point) {
    __m128i ones = _mm_shuffle_epi8(digit_values(at), _mm_load_si128((const __m128i *)SHUFFLES[length][point]));
    __m128i twos = _mm_maddubs_epi16(ones, _mm_set1_epi16(1 << 8 | 10));
    __m128i fours = _mm_madd_epi16(twos, _mm_set1_epi32(1 << 16 | 100));
    __m128i eights = _mm_madd_epi16(_mm_packus_epi32(fours, fours), _mm_set1_epi32(1 << 16 | 10000));
    uint64_t halves = (uint64_t)_mm_cvtsi128_si64(eights);
    return (halves & UINT32_MAX) * 100000000 + (halves >> 32);
}

#include "parse_vector.h"

const Parser *fastest_parser(void) {
    static const Parser parser = {"AVX2", count, parse};
    bool usable = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
    return usable ? &parser : &PORTABLE_PARSER;
}
#endif
