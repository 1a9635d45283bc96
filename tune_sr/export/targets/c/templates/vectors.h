/* Vectors as wide as the processor's. Only this part names an instruction set. */

#if !defined(__GNUC__) && !defined(__clang__)
#error "This file needs the vector types of gcc or clang."
#endif

#if defined(__AVX512F__)
#include <immintrin.h>
#define NN_LANES 16
#elif defined(__AVX2__)
#include <immintrin.h>
#define NN_LANES 8
#elif defined(__SSE2__)
#include <emmintrin.h>
#define NN_LANES 4
#elif defined(__aarch64__) && defined(__ARM_NEON)
#include <arm_neon.h>
#define NN_LANES 4
#else
#define NN_LANES 4
#endif

#define NN_INLINE static inline __attribute__((always_inline, unused))
#define NN_KERNEL static __attribute__((noinline, unused))
#define NN_TABLE __attribute__((aligned(64), unused))
#if defined(__clang__)
#define NN_UNROLL _Pragma("unroll")
#else
#define NN_UNROLL _Pragma("GCC unroll 16")
#endif

typedef float nn_floats __attribute__((vector_size(4 * NN_LANES), may_alias));
typedef int32_t nn_ints __attribute__((vector_size(4 * NN_LANES), may_alias));
typedef uint32_t nn_bits __attribute__((vector_size(4 * NN_LANES), may_alias));

NN_INLINE nn_floats nn_all(float x) {
    const nn_floats zero = {0};
    return x - zero;
}

NN_INLINE nn_floats nn_load(const float *from) {
    nn_floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

NN_INLINE nn_floats nn_where(nn_ints mask, nn_floats yes, nn_floats no) {
    return (nn_floats)((mask & (nn_ints)yes) | (~mask & (nn_ints)no));
}

/* Each instruction set gives:
 *   fma(a, b, c)         a * b + c
 *   max(a, x), min(a, x) NaN where x is NaN
 *   sqrt(x)
 *   flags(mask)          a bit for each lane
 *   quads(from, at)      from[at[0]..+3], from[at[4]..+3] and so on, side by side
 *   low(a, b), high(a, b)    within each quad, the first or the last halves of a and b, interleaved */
#if defined(__AVX512F__)

/* The forms without a mask make g++ 12 warn about its own header. */
NN_INLINE nn_floats nn_fma(nn_floats a, nn_floats b, nn_floats c) { return _mm512_fmadd_ps(a, b, c); }
NN_INLINE nn_floats nn_max(nn_floats a, nn_floats x) { return _mm512_maskz_max_ps(0xffff, a, x); }
NN_INLINE nn_floats nn_min(nn_floats a, nn_floats x) { return _mm512_maskz_min_ps(0xffff, a, x); }
NN_INLINE nn_floats nn_sqrt(nn_floats x) { return _mm512_maskz_sqrt_ps(0xffff, x); }
NN_INLINE nn_floats nn_low(nn_floats a, nn_floats b) { return _mm512_maskz_unpacklo_ps(0xffff, a, b); }
NN_INLINE nn_floats nn_high(nn_floats a, nn_floats b) { return _mm512_maskz_unpackhi_ps(0xffff, a, b); }
NN_INLINE uint32_t nn_flags(nn_ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
NN_INLINE nn_floats nn_quads(const float *from, const uint32_t *at) {
    __m512 x = _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(from + at[0]));
    x = _mm512_insertf32x4(x, _mm_loadu_ps(from + at[4]), 1);
    x = _mm512_insertf32x4(x, _mm_loadu_ps(from + at[8]), 2);
    return _mm512_insertf32x4(x, _mm_loadu_ps(from + at[12]), 3);
}

#elif defined(__AVX2__)

#if defined(__FMA__)
NN_INLINE nn_floats nn_fma(nn_floats a, nn_floats b, nn_floats c) { return _mm256_fmadd_ps(a, b, c); }
#else
NN_INLINE nn_floats nn_fma(nn_floats a, nn_floats b, nn_floats c) { return a * b + c; }
#endif
NN_INLINE nn_floats nn_max(nn_floats a, nn_floats x) { return _mm256_max_ps(a, x); }
NN_INLINE nn_floats nn_min(nn_floats a, nn_floats x) { return _mm256_min_ps(a, x); }
NN_INLINE nn_floats nn_sqrt(nn_floats x) { return _mm256_sqrt_ps(x); }
NN_INLINE nn_floats nn_low(nn_floats a, nn_floats b) { return _mm256_unpacklo_ps(a, b); }
NN_INLINE nn_floats nn_high(nn_floats a, nn_floats b) { return _mm256_unpackhi_ps(a, b); }
NN_INLINE uint32_t nn_flags(nn_ints mask) { return (uint32_t)_mm256_movemask_ps((__m256)mask); }
NN_INLINE nn_floats nn_quads(const float *from, const uint32_t *at) {
    const __m256 x = _mm256_castps128_ps256(_mm_loadu_ps(from + at[0]));
    return _mm256_insertf128_ps(x, _mm_loadu_ps(from + at[4]), 1);
}

#elif defined(__SSE2__)

NN_INLINE nn_floats nn_fma(nn_floats a, nn_floats b, nn_floats c) { return a * b + c; }
NN_INLINE nn_floats nn_max(nn_floats a, nn_floats x) { return _mm_max_ps(a, x); }
NN_INLINE nn_floats nn_min(nn_floats a, nn_floats x) { return _mm_min_ps(a, x); }
NN_INLINE nn_floats nn_sqrt(nn_floats x) { return _mm_sqrt_ps(x); }
NN_INLINE nn_floats nn_low(nn_floats a, nn_floats b) { return _mm_unpacklo_ps(a, b); }
NN_INLINE nn_floats nn_high(nn_floats a, nn_floats b) { return _mm_unpackhi_ps(a, b); }
NN_INLINE uint32_t nn_flags(nn_ints mask) { return (uint32_t)_mm_movemask_ps((__m128)mask); }
NN_INLINE nn_floats nn_quads(const float *from, const uint32_t *at) { return nn_load(from + at[0]); }

#elif defined(__aarch64__) && defined(__ARM_NEON)

NN_INLINE nn_floats nn_fma(nn_floats a, nn_floats b, nn_floats c) { return vfmaq_f32(c, a, b); }
NN_INLINE nn_floats nn_max(nn_floats a, nn_floats x) { return vmaxq_f32(a, x); }
NN_INLINE nn_floats nn_min(nn_floats a, nn_floats x) { return vminq_f32(a, x); }
NN_INLINE nn_floats nn_sqrt(nn_floats x) { return vsqrtq_f32(x); }
NN_INLINE nn_floats nn_low(nn_floats a, nn_floats b) { return vzip1q_f32(a, b); }
NN_INLINE nn_floats nn_high(nn_floats a, nn_floats b) { return vzip2q_f32(a, b); }
NN_INLINE uint32_t nn_flags(nn_ints mask) {
    const nn_ints bits = {1, 2, 4, 8};
    return vaddvq_u32((uint32x4_t)(mask & bits));
}
NN_INLINE nn_floats nn_quads(const float *from, const uint32_t *at) { return nn_load(from + at[0]); }

#else

NN_INLINE nn_floats nn_fma(nn_floats a, nn_floats b, nn_floats c) { return a * b + c; }
NN_INLINE nn_floats nn_max(nn_floats a, nn_floats x) { return nn_where(a > x, a, x); }
NN_INLINE nn_floats nn_min(nn_floats a, nn_floats x) { return nn_where(a < x, a, x); }
NN_INLINE nn_floats nn_sqrt(nn_floats x) {
    const nn_floats roots = {sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
    return roots;
}
NN_INLINE nn_floats nn_low(nn_floats a, nn_floats b) {
    const nn_floats mixed = {a[0], b[0], a[1], b[1]};
    return mixed;
}
NN_INLINE nn_floats nn_high(nn_floats a, nn_floats b) {
    const nn_floats mixed = {a[2], b[2], a[3], b[3]};
    return mixed;
}
NN_INLINE uint32_t nn_flags(nn_ints mask) {
    return (uint32_t)((mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8));
}
NN_INLINE nn_floats nn_quads(const float *from, const uint32_t *at) { return nn_load(from + at[0]); }

#endif

/* A run is four neighbouring cells: where it starts, then the slot of each. Lane n reads from + at[n]. */
NN_KERNEL void nn_read_runs(nn_floats *slots, const float *from, const uint32_t *at, const uint32_t *runs,
                            size_t count) {
    uint32_t lanes[NN_LANES];
    memcpy(lanes, at, sizeof lanes);
    for (; count; count--, runs += 5) {
        const float *run = from + runs[0];
        const nn_floats a = nn_quads(run, lanes), b = nn_quads(run, lanes + 1);
        const nn_floats c = nn_quads(run, lanes + 2), d = nn_quads(run, lanes + 3);
        slots[runs[1]] = nn_low(nn_low(a, c), nn_low(b, d));
        slots[runs[2]] = nn_high(nn_low(a, c), nn_low(b, d));
        slots[runs[3]] = nn_low(nn_high(a, c), nn_high(b, d));
        slots[runs[4]] = nn_high(nn_high(a, c), nn_high(b, d));
    }
}
