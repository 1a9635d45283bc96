/* A quantised network prepares its inputs in double, and makes its long sums so. */

typedef uint64_t nn_words __attribute__((vector_size(4 * NN_LANES)));

/* The expression reads the lanes of `half`. */
#define NN_IN_DOUBLE(target, expression) { \
    nn_doubles halves[2]; \
    NN_UNROLL for (int half = 0; half < 2; half++) halves[half] = expression; \
    target = nn_narrow(halves[0], halves[1]); }

NN_INLINE nn_doubles nn_all_doubles(double x) {
    const nn_doubles zero = {0};
    return x - zero;
}

NN_INLINE nn_doubles nn_load_doubles(const double *from, int half) {
    nn_doubles x;
    memcpy(&x, from + half * (NN_LANES / 2), sizeof x);
    return x;
}

#define nn_double_where(mask, yes, no) nn_choose((nn_words)(mask), yes, no)
NN_INLINE nn_doubles nn_choose(nn_words mask, nn_doubles yes, nn_doubles no) {
    return (nn_doubles)((mask & (nn_words)yes) | (~mask & (nn_words)no));
}

NN_INLINE nn_doubles nn_double_abs(nn_doubles x) { return (nn_doubles)((nn_words)x & INT64_MAX); }
NN_INLINE nn_doubles nn_double_square(nn_doubles x) { return x * x; }
NN_INLINE nn_doubles nn_double_reciprocal(nn_doubles x) { return 1.0 / x; }
NN_INLINE nn_doubles nn_double_sqrt(nn_doubles x) { NN_EACH_LANE(x, sqrt(x[lane])) }
NN_INLINE nn_doubles nn_double_exp(nn_doubles x) { NN_EACH_LANE(x, exp(x[lane])) }
NN_INLINE nn_doubles nn_double_expm1(nn_doubles x) { NN_EACH_LANE(x, expm1(x[lane])) }
NN_INLINE nn_doubles nn_double_tanh(nn_doubles x) { NN_EACH_LANE(x, tanh(x[lane])) }
NN_INLINE nn_doubles nn_double_asinh(nn_doubles x) { NN_EACH_LANE(x, asinh(x[lane])) }
NN_INLINE nn_doubles nn_double_sin(nn_doubles x) { NN_EACH_LANE(x, sin(x[lane])) }
NN_INLINE nn_doubles nn_double_cos(nn_doubles x) { NN_EACH_LANE(x, cos(x[lane])) }

NN_INLINE nn_doubles nn_double_sign(nn_doubles x) {
    return nn_double_where(x > 0.0, nn_all_doubles(1), nn_double_where(x < 0.0, nn_all_doubles(-1), x));
}

NN_INLINE nn_doubles nn_within(nn_doubles x, nn_doubles low, nn_doubles high) {
    return nn_double_where(x < low, low, nn_double_where(x > high, high, x));
}

NN_INLINE nn_doubles nn_double_relu(nn_doubles x) { return nn_double_where(x < 0.0, nn_all_doubles(0), x); }

/* Rounds to a multiple of the step, which is a power of two. A sum with `large` has no finer bits. */
NN_INLINE nn_doubles nn_on_grid(nn_doubles x, nn_doubles step, nn_doubles low, nn_doubles high) {
    const nn_doubles large = step * 6755399441055744.0, sum = nn_within(x, low, high) + large;
    return nn_double_abs(sum) - large; /* The sum is positive. Taking its size keeps compilers from cancelling. */
}

NN_KERNEL nn_doubles nn_unusual_log(nn_doubles x, double plus) {
    NN_EACH_LANE(x, plus > 0 ? log1p(x[lane]) : log(x[lane]))
}

/* log(x + plus), where `plus` is 0 or 1. It is n log(2) + 2 atanh(f / (2 + f)), with x + plus = 2^n (1 + f). */
NN_INLINE nn_doubles nn_log_of_sum(nn_doubles x, double plus) {
    const nn_doubles sum = x + plus;
    if (nn_flags(~((nn_ints)(sum > 1e-300) & (nn_ints)(sum < 1e300)))) return nn_unusual_log(x, plus);
    const nn_words biased = ((nn_words)sum + 0x00095f619980c433u) >> 52; /* 1023 + n */
    const nn_doubles n = (nn_doubles)(biased | 0x4330000000000000u) - 4503599627371519.0;
    const nn_doubles power = (nn_doubles)(biased << 52), rest = x - (power - plus);
    const nn_doubles s = rest / (2.0 * power + rest), square = s * s, fourth = square * square;
    nn_doubles even = nn_all_doubles(2.0 / 21), odd = nn_all_doubles(2.0 / 23);
    NN_UNROLL for (int k = 17; k > 0; k -= 4) even = even * fourth + 2.0 / k, odd = odd * fourth + 2.0 / (k + 2);
    return n * 0.6931471805599453 + (odd * square + even) * s;
}

NN_INLINE nn_doubles nn_double_log(nn_doubles x) { return nn_log_of_sum(x, 0); }
NN_INLINE nn_doubles nn_double_log1p(nn_doubles x) { return nn_log_of_sum(x, 1); }

/* One vector of each unit. A unit has a bias and then `length` weights, whose sources lie `from_pitch` apart. */
NN_KERNEL void nn_long_sums(float *to, size_t to_pitch, const float *from, size_t from_pitch, size_t units,
                            const double *numbers, const uint32_t *sources, const uint32_t *lengths, double step,
                            double low, double high) {
    for (size_t unit = 0; unit < units; unit++) {
        nn_doubles sums[2];
        sums[0] = sums[1] = nn_all_doubles(*numbers++);
        for (uint32_t left = lengths[unit]; left; left--, numbers++) {
            const nn_floats x = nn_load(from + *sources++ * from_pitch);
            NN_UNROLL for (int half = 0; half < 2; half++) sums[half] += *numbers * nn_widen(x, half);
        }
        NN_IN_DOUBLE(*(nn_floats *)(to + unit * to_pitch),
                     nn_on_grid(sums[half], nn_all_doubles(step), nn_all_doubles(low), nn_all_doubles(high)))
    }
}

NN_KERNEL void nn_long_sums_single(float *slots, size_t to, size_t units, const double *numbers,
                                   const uint32_t *sources, const uint32_t *lengths, double step, double low,
                                   double high) {
    for (size_t unit = 0; unit < units; unit++) {
        double sum = *numbers++;
        for (uint32_t left = lengths[unit]; left; left--) sum += *numbers++ * (double)slots[*sources++];
        slots[to + unit] = (float)(rint((sum < low ? low : sum > high ? high : sum) / step) * step);
    }
}
