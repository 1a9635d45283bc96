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
#define NN_UNROLL_LONG _Pragma("unroll 64")
#else
#define NN_UNROLL _Pragma("GCC unroll 16")
#define NN_UNROLL_LONG _Pragma("GCC unroll 64")
#endif

typedef float nn_floats __attribute__((vector_size(4 * NN_LANES), may_alias));
typedef int32_t nn_ints __attribute__((vector_size(4 * NN_LANES), may_alias));
typedef uint32_t nn_bits __attribute__((vector_size(4 * NN_LANES), may_alias));
typedef double nn_doubles __attribute__((vector_size(4 * NN_LANES))); /* They hold half of the lanes. */
typedef float nn_quad __attribute__((vector_size(16)));

NN_INLINE nn_floats nn_all(float x) {
    const nn_floats zero = {0};
    return x - zero;
}

NN_INLINE nn_floats nn_load(const float *from) {
    nn_floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

/* Hides a table's values from the compiler, which would keep a whole vector for each of them. */
NN_INLINE const void *nn_unknown(const void *table) {
    __asm__ __volatile__("" : "+r"(table));
    return table;
}

NN_INLINE nn_floats nn_pick(const float *from, const uint32_t *at) {
    nn_floats x = {0};
    NN_UNROLL for (size_t lane = 0; lane < NN_LANES; lane++) x[lane] = from[at[lane]];
    return x;
}

NN_INLINE nn_floats nn_where(nn_ints mask, nn_floats yes, nn_floats no) {
    return (nn_floats)((mask & (nn_ints)yes) | (~mask & (nn_ints)no));
}

/* Each instruction set gives:
 *   fma(a, b, c)         a * b + c
 *   max(a, x), min(a, x) NaN where x is NaN
 *   sqrt(x)
 *   rough_rsqrt(x)       1 / sqrt(x), to at least 11 bits
 *   flags(mask)          a bit for each lane
 *   quads(from, at)      from[at[0]..+3], from[at[4]..+3] and so on, side by side
 *   low(a, b), high(a, b)    within each quad, the first or the last halves of a and b, interleaved */
#if defined(__AVX512F__)

/* The forms without a mask make g++ 12 warn about its own header. */
NN_INLINE nn_floats nn_fma(nn_floats a, nn_floats b, nn_floats c) { return _mm512_fmadd_ps(a, b, c); }
NN_INLINE nn_floats nn_max(nn_floats a, nn_floats x) { return _mm512_maskz_max_ps(0xffff, a, x); }
NN_INLINE nn_floats nn_min(nn_floats a, nn_floats x) { return _mm512_maskz_min_ps(0xffff, a, x); }
NN_INLINE nn_floats nn_sqrt(nn_floats x) { return _mm512_maskz_sqrt_ps(0xffff, x); }
NN_INLINE nn_floats nn_rough_rsqrt(nn_floats x) { return _mm512_maskz_rsqrt14_ps(0xffff, x); }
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
NN_INLINE nn_floats nn_rough_rsqrt(nn_floats x) { return _mm256_rsqrt_ps(x); }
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
NN_INLINE nn_floats nn_rough_rsqrt(nn_floats x) { return _mm_rsqrt_ps(x); }
NN_INLINE nn_floats nn_low(nn_floats a, nn_floats b) { return _mm_unpacklo_ps(a, b); }
NN_INLINE nn_floats nn_high(nn_floats a, nn_floats b) { return _mm_unpackhi_ps(a, b); }
NN_INLINE uint32_t nn_flags(nn_ints mask) { return (uint32_t)_mm_movemask_ps((__m128)mask); }
NN_INLINE nn_floats nn_quads(const float *from, const uint32_t *at) { return nn_load(from + at[0]); }

#elif defined(__aarch64__) && defined(__ARM_NEON)

NN_INLINE nn_floats nn_fma(nn_floats a, nn_floats b, nn_floats c) { return vfmaq_f32(c, a, b); }
NN_INLINE nn_floats nn_max(nn_floats a, nn_floats x) { return vmaxq_f32(a, x); }
NN_INLINE nn_floats nn_min(nn_floats a, nn_floats x) { return vminq_f32(a, x); }
NN_INLINE nn_floats nn_sqrt(nn_floats x) { return vsqrtq_f32(x); }
NN_INLINE nn_floats nn_rough_rsqrt(nn_floats x) {
    const nn_floats guess = vrsqrteq_f32(x);
    return guess * vrsqrtsq_f32(x * guess, guess);
}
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
NN_INLINE nn_floats nn_rough_rsqrt(nn_floats x) { return 1.0f / nn_sqrt(x); }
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

/* Only the widest instruction sets have their own:
 *   round(x)             to the nearest whole number, and a tie to the even one
 *   only(flags, x)       zero in the lanes whose bits are not set
 *   evens(a, b)          every second lane of a, then of b
 *   upper(x, lanes)      its first lanes hold those from `lanes` on, which is 4 or 8
 *   widen(x, half), narrow(low, high)    from floats to doubles, and back
 *   scaled(x, n)         x 2^n. It exists only with 16 lanes */
#if defined(__AVX512F__)

NN_INLINE nn_floats nn_scaled(nn_floats x, nn_floats n) { return _mm512_maskz_scalef_ps((__mmask16)0xffff, x, n); }
NN_INLINE nn_floats nn_round(nn_floats x) { return _mm512_maskz_roundscale_ps((__mmask16)0xffff, x, 8); }
NN_INLINE nn_floats nn_only(uint32_t flags, nn_floats x) { return _mm512_maskz_mov_ps((__mmask16)flags, x); }
NN_INLINE nn_floats nn_evens(nn_floats a, nn_floats b) {
    const nn_ints places = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return _mm512_permutex2var_ps(a, (__m512i)places, b);
}
NN_INLINE nn_floats nn_upper(nn_floats x, int lanes) {
    if (lanes == 8) return _mm512_maskz_shuffle_f32x4(0xffff, x, x, 0x4e);
    return _mm512_maskz_shuffle_f32x4(0xffff, x, x, 0xb1);
}
NN_INLINE nn_doubles nn_widen(nn_floats x, int half) {
    const __m256d low = _mm512_maskz_extractf64x4_pd(15, (__m512d)x, 0);
    return _mm512_maskz_cvtps_pd(0xff, (__m256)(half ? _mm512_maskz_extractf64x4_pd(15, (__m512d)x, 1) : low));
}
NN_INLINE nn_floats nn_narrow(nn_doubles low, nn_doubles high) {
    const __m512d x = _mm512_maskz_broadcast_f64x4(0xff, (__m256d)_mm512_maskz_cvtpd_ps(0xff, low));
    return (nn_floats)_mm512_maskz_insertf64x4(0xff, x, (__m256d)_mm512_maskz_cvtpd_ps(0xff, high), 1);
}

#elif defined(__AVX2__)

NN_INLINE nn_floats nn_round(nn_floats x) { return _mm256_round_ps(x, 8); }
NN_INLINE nn_floats nn_only(uint32_t flags, nn_floats x) {
    const nn_bits bits = {1, 2, 4, 8, 16, 32, 64, 128};
    return (nn_floats)(((bits & flags) == bits) & (nn_ints)x);
}
NN_INLINE nn_floats nn_evens(nn_floats a, nn_floats b) {
    return (nn_floats)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(a, b, 0x88), 0xd8);
}
NN_INLINE nn_floats nn_upper(nn_floats x, int lanes) { return (void)lanes, _mm256_permute2f128_ps(x, x, 1); }
NN_INLINE nn_doubles nn_widen(nn_floats x, int half) {
    return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(x, 1) : _mm256_castps256_ps128(x));
}
NN_INLINE nn_floats nn_narrow(nn_doubles low, nn_doubles high) {
    return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm256_cvtpd_ps(low)), _mm256_cvtpd_ps(high), 1);
}

#else

/* Adding 2^23 leaves the whole number in the low bits. */
NN_INLINE nn_floats nn_round(nn_floats x) {
    const nn_floats size = (nn_floats)((nn_ints)x & 0x7fffffff);
    const nn_floats whole = __builtin_convertvector((nn_ints)(size + 8388608.0f) - 0x4b000000, nn_floats);
    return nn_where(size < 8388608.0f, nn_where(x < 0.0f, -whole, whole), x);
}
NN_INLINE nn_floats nn_only(uint32_t flags, nn_floats x) {
    const nn_bits bits = {1, 2, 4, 8};
    return (nn_floats)(((bits & flags) == bits) & (nn_ints)x);
}
NN_INLINE nn_floats nn_evens(nn_floats a, nn_floats b) {
    const nn_floats mixed = {a[0], a[2], b[0], b[2]};
    return mixed;
}
NN_INLINE nn_floats nn_upper(nn_floats x, int lanes) { return (void)lanes, x; }
NN_INLINE nn_doubles nn_widen(nn_floats x, int half) {
    const nn_doubles wide = {x[2 * half], x[2 * half + 1]};
    return wide;
}
NN_INLINE nn_floats nn_narrow(nn_doubles low, nn_doubles high) {
    const nn_floats x = {(float)low[0], (float)low[1], (float)high[0], (float)high[1]};
    return x;
}

#endif

/* Within each quad of lanes, columns[k] gets element k of a, b, c and d. */
NN_INLINE void nn_transpose(nn_floats *columns, nn_floats a, nn_floats b, nn_floats c, nn_floats d) {
    columns[0] = nn_low(nn_low(a, c), nn_low(b, d));
    columns[1] = nn_high(nn_low(a, c), nn_low(b, d));
    columns[2] = nn_low(nn_high(a, c), nn_high(b, d));
    columns[3] = nn_high(nn_high(a, c), nn_high(b, d));
}

/* A run is four neighbouring cells: where it starts, then the slot of each. Lane n reads from + at[n]. */
NN_INLINE void nn_read_run(nn_floats *slots, const float *from, const uint32_t *at, const uint32_t *run) {
    nn_floats cells[4];
    from += run[0];
    nn_transpose(cells, nn_quads(from, at), nn_quads(from, at + 1), nn_quads(from, at + 2), nn_quads(from, at + 3));
    NN_UNROLL for (size_t n = 0; n < 4; n++) slots[run[1 + n]] = cells[n];
}

NN_KERNEL void nn_read_runs(nn_floats *slots, const float *from, const uint32_t *at, const uint32_t *runs,
                            size_t count) {
    uint32_t lanes[NN_LANES];
    memcpy(lanes, at, sizeof lanes);
    for (; count; count--, runs += 5) nn_read_run(slots, from, lanes, runs);
}
