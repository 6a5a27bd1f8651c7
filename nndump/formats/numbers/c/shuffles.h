/* Byte shuffles that move a token's digits to the end of a vector, close the gap at its point, and zero the rest. */
#ifndef NNDUMP_SHUFFLES_H
#define NNDUMP_SHUFFLES_H

#include <stdint.h>

/* For n bytes with a point at p (p == n if there is none): which digit lane i holds, and which byte that is. */
#define DIGIT(n, p, i) ((i) - 16 + (n) - ((p) < (n)))
#define LANE(n, p, i) (DIGIT(n, p, i) < 0 ? 0x80 : DIGIT(n, p, i) + (DIGIT(n, p, i) >= (p)))
#define LANES4(n, p, i) LANE(n, p, i), LANE(n, p, i + 1), LANE(n, p, i + 2), LANE(n, p, i + 3)
#define LANES(n, p) {LANES4(n, p, 0), LANES4(n, p, 4), LANES4(n, p, 8), LANES4(n, p, 12)}
#define POINTS4(n, p) LANES(n, p), LANES(n, p + 1), LANES(n, p + 2), LANES(n, p + 3)
#define POINTS(n) {POINTS4(n, 0), POINTS4(n, 4), POINTS4(n, 8), POINTS4(n, 12)}
#define LENGTHS4(n) POINTS(n), POINTS(n + 1), POINTS(n + 2), POINTS(n + 3)

/* Indexed by length, then by point. */
static const _Alignas(16) uint8_t SHUFFLES[16][16][16] = {LENGTHS4(0), LENGTHS4(4), LENGTHS4(8), LENGTHS4(12)};

#endif
