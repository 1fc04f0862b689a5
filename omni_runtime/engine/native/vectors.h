// Vectors of the machine's width. All that differs between the two builds is in this file.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __AVX2__
#include <immintrin.h>
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(2 * LANES)));

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }

INLINE floats splat(float value) { return value - (floats){0}; }

INLINE floats load(const void *from) {
    floats value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(float *to, floats value) { memcpy(to, &value, sizeof value); }

// At the end of a row, where only `left` values remain. The other lanes read as zero.
INLINE floats load_some(const float *from, int left) {
    if (__builtin_expect(left >= LANES, 1)) return load(from);
    floats value = {0};
    memcpy(&value, from, left * sizeof(float));
    return value;
}

INLINE void store_some(float *to, floats value, int left) {
    if (__builtin_expect(left >= LANES, 1)) return store(to, value);
    floats copy = value;
    memcpy(to, &copy, left * sizeof(float));
}

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE float sum_lanes(floats value) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += value[lane];
    return sum;
}

// `Pairs` holds two int8 weights a lane. `dot_pairs` multiplies each by the same two int16 inputs.
#ifdef __AVX2__
typedef __m256i Pairs;

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }

INLINE Pairs load_pairs(const char *from) {
    return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
}

INLINE ints dot_pairs(Pairs weights, const int16_t *inputs) {
    int32_t both;
    memcpy(&both, inputs, sizeof both);
    return (ints)_mm256_madd_epi16(weights, _mm256_set1_epi32(both));
}
#else
typedef struct {
    ints first, second;
} Pairs;

INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }

INLINE Pairs load_pairs(const char *from) {
    shorts packed;
    memcpy(&packed, from, sizeof packed);
    ints both = __builtin_convertvector(packed, ints);
    return (Pairs){(ints)((words)both << 24) >> 24, both >> 8};
}

INLINE ints dot_pairs(Pairs weights, const int16_t *inputs) {
    return weights.first * (int32_t)inputs[0] + weights.second * (int32_t)inputs[1];
}
#endif

// To the nearest integer, for magnitudes under 2^22: the addition pushes the fraction out.
INLINE ints nearest(floats value) {
    const floats shift = splat(0x1.8p23f);
    return (ints)((words)(value + shift) - (words)shift);
}

// e^x for x <= 0, as 2^n times a Taylor series. It is exactly 0 where float32 would underflow.
INLINE floats exp_negative(floats x) {
    ints power = nearest(x * 1.44269504f);
    floats n = __builtin_convertvector(power, floats);
    floats rest = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts.
    const float terms[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    floats series = splat(1 / 5040.f);
    UNROLLED for (int i = 0; i < 7; i++) series = multiply_add(series, rest, splat(terms[i]));
    return choose(x < -87.f, splat(0), series * (floats)((words)(power + 127) << 23));
}
