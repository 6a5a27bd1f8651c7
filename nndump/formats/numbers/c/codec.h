/* Number text to arrays, and back. Nothing here depends on Python or on the locale, or keeps state. */
#ifndef NNDUMP_CODEC_H
#define NNDUMP_CODEC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_TOKEN 100  /* Longer tokens are bad. The largest float32 takes 47 bytes as %f. */
#define MAX_PRINTED 24 /* Room for one value, its separator and a line end. */
#define NO_BAD_TOKEN ((ptrdiff_t)-1)

typedef enum { FLOAT32, UINT8, INT8, INT16, INT32, INT64 } Type;

typedef struct {
    void *data;
    size_t size; /* In elements. */
    Type type;
} Array;

/* Tokens are separated by any run of space, tab, CR, LF, comma and square brackets. */
typedef struct {
    const char *name;
    size_t (*count)(const char *text, size_t length);
    /* Fills `out` from the first tokens. Returns the offset of the first bad one, or NO_BAD_TOKEN. */
    ptrdiff_t (*parse)(const char *text, size_t length, Array out);
} Parser;

extern const Parser PORTABLE_PARSER;

/* The vector parser that this processor can run, or else the portable one. */
const Parser *fastest_parser(void);

#if defined(__GNUC__) && defined(__x86_64__)
#define HAVE_AVX2
#elif defined(__GNUC__) && defined(__AARCH64EL__) && defined(__ARM_NEON)
#define HAVE_NEON
#endif

/* Writes each value as %g or %d, then `separator`, and a line end after every `row` values, counting from `column`.
 * `text` needs MAX_PRINTED bytes for each value. Returns the length written. */
size_t format_values(Array values, char separator, size_t row, size_t column, char *text);

#endif
