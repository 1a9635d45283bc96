/* Functions of each lane. nn_NAME computes the graph's elementwise operation NAME, as torch defines it. */

NN_INLINE nn_floats nn_add(nn_floats x, float term) { return x + term; }
NN_INLINE nn_floats nn_multiply(nn_floats x, float factor) { return x * factor; }
NN_INLINE nn_floats nn_at_least(nn_floats x, float bound) { return nn_max(nn_all(bound), x); }
NN_INLINE nn_floats nn_at_most(nn_floats x, float bound) { return nn_min(nn_all(bound), x); }
NN_INLINE nn_floats nn_relu(nn_floats x) { return nn_at_least(x, 0.0f); }
NN_INLINE nn_floats nn_abs(nn_floats x) { return (nn_floats)((nn_ints)x & 0x7fffffff); }
NN_INLINE nn_floats nn_square(nn_floats x) { return x * x; }
NN_INLINE nn_floats nn_reciprocal(nn_floats x) { return 1.0f / x; }
NN_INLINE nn_floats nn_to_floats(nn_ints n) { return __builtin_convertvector(n, nn_floats); }
NN_INLINE nn_floats nn_sign(nn_floats x) { return nn_to_floats((x < 0.0f) - (x > 0.0f)); }
NN_INLINE nn_floats nn_horner(nn_floats sum, nn_floats x, float next) { return nn_fma(sum, x, nn_all(next)); }

/* exp(x) - 1 by its series, for |x| up to log(2) / 2. */
NN_INLINE nn_floats nn_expm1_near_zero(nn_floats x) {
    nn_floats sum = nn_horner(nn_all(1.0f / 720), x, 1.0f / 120);
    sum = nn_horner(sum, x, 1.0f / 24);
    sum = nn_horner(sum, x, 1.0f / 6);
    sum = nn_horner(sum, x, 0.5f);
    return nn_fma(sum, x * x, x);
}

/* exp(x) for x from -87 to 88, as 2^n exp(rest). Adding 1.5 * 2^23 leaves n in the low bits. */
NN_INLINE nn_floats nn_exp_in_range(nn_floats x) {
    const nn_bits n = (nn_bits)nn_horner(x, nn_all(1.44269504f), 12582912.0f) - 0x4b400000u;
    const nn_floats rest = nn_fma(nn_to_floats((nn_ints)n), nn_all(-0.693147181f), x);
    const nn_floats power = (nn_floats)((n + 127u) << 23);
    return nn_fma(nn_expm1_near_zero(rest), power, power);
}

NN_INLINE nn_floats nn_exp(nn_floats x) {
    const nn_floats root = nn_exp_in_range(0.5f * nn_at_most(nn_at_least(x, -110.0f), 90.0f));
    return root * root;
}

NN_INLINE nn_floats nn_expm1(nn_floats x) {
    return nn_where(nn_abs(x) < 0.34f, nn_expm1_near_zero(x), nn_exp(x) - 1.0f);
}

/* log(x) for normal positive x, as n log(2) + log(m) with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1)). */
NN_INLINE nn_floats nn_log_in_range(nn_floats x) {
    const nn_ints n = (nn_ints)((nn_bits)x - 0x3f3504f3u) >> 23;
    const nn_floats m = (nn_floats)((nn_bits)x - ((nn_bits)n << 23));
    const nn_floats s = (m - 1.0f) / (m + 1.0f);
    nn_floats sum = nn_horner(nn_all(2.0f / 9), s * s, 2.0f / 7);
    sum = nn_horner(sum, s * s, 2.0f / 5);
    sum = nn_horner(sum, s * s, 2.0f / 3);
    sum = nn_horner(sum, s * s, 2.0f);
    return nn_fma(nn_to_floats(n), nn_all(0.693147181f), sum * s);
}

NN_INLINE nn_floats nn_log(nn_floats x) {
    const nn_ints tiny = x < 1e-30f, ordinary = (x > 0.0f) & (x <= FLT_MAX);
    const nn_floats scaled = nn_log_in_range(nn_where(tiny, x * 16777216.0f, x));
    const nn_floats zero = nn_all(0.0f), minus_infinity = (nn_floats)((nn_bits)zero | 0xff800000u);
    const nn_floats special = nn_where(x == 0.0f, minus_infinity, (nn_floats)((nn_ints)x | (x < 0.0f)));
    return nn_where(ordinary, scaled - nn_where(tiny, nn_all(16.6355323f), zero), special);
}

/* The second term restores what rounding 1 + x has lost. */
NN_INLINE nn_floats nn_log1p(nn_floats x) {
    const nn_floats sum = 1.0f + x;
    return nn_log(sum) + nn_where(nn_abs(x) < 0.5f, (x - (sum - 1.0f)) / sum, nn_all(0.0f));
}

/* Above 1e6, asinh(x) is log(2 x), and the square would soon overflow. */
NN_INLINE nn_floats nn_asinh(nn_floats x) {
    const nn_floats size = nn_abs(x), square = size * size;
    const nn_floats near = nn_log1p(size + square / (1.0f + nn_sqrt(1.0f + square)));
    return nn_sign(x) * nn_where(size > 1e6f, nn_log(size) + 0.693147181f, near);
}

NN_INLINE nn_floats nn_sigmoid(nn_floats x) { return 1.0f / (1.0f + nn_exp(-x)); }
NN_INLINE nn_floats nn_silu(nn_floats x) { return x / (1.0f + nn_exp(-x)); }
NN_INLINE nn_floats nn_leaky_relu(nn_floats x, float slope) { return nn_where(x > 0.0f, x, x * slope); }
NN_INLINE nn_floats nn_hardsigmoid(nn_floats x) { return nn_at_most(nn_relu(x + 3.0f), 6.0f) / 6.0f; }
NN_INLINE nn_floats nn_hardswish(nn_floats x) { return x * nn_hardsigmoid(x); }

NN_INLINE nn_floats nn_tanh(nn_floats x) {
    const nn_floats grown = nn_expm1(2.0f * nn_at_most(x, 20.0f));
    return grown / (grown + 2.0f);
}

NN_INLINE nn_floats nn_elu(nn_floats x, float depth, float scale, float rate) {
    return scale * nn_where(x > 0.0f, x, depth * nn_expm1(x * rate));
}

NN_INLINE nn_floats nn_softplus(nn_floats x, float beta, float threshold) {
    return nn_where(x * beta > threshold, x, nn_log1p(nn_exp(x * beta)) / beta);
}

NN_INLINE nn_floats nn_mish(nn_floats x) { return x * nn_tanh(nn_softplus(x, 1.0f, 20.0f)); }
NN_INLINE nn_floats nn_log_sigmoid(nn_floats x) { return -nn_softplus(-x, 1.0f, 20.0f); }
NN_INLINE nn_floats nn_gelu_tanh(nn_floats x) {
    return x * nn_sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
}

/* The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun. */
NN_INLINE nn_floats nn_gelu_none(nn_floats x) {
    const nn_floats t = 1.0f / (1.0f + 0.2316419f * nn_abs(x));
    nn_floats tail = nn_horner(nn_all(1.330274429f), t, -1.821255978f);
    tail = nn_horner(tail, t, 1.781477937f);
    tail = nn_horner(tail, t, -0.356563782f);
    tail = nn_horner(tail, t, 0.319381530f);
    tail *= t * 0.39894228f * nn_exp(-0.5f * x * x);
    return x * nn_where(x > 0.0f, 1.0f - tail, tail);
}

/* To the nearest whole number, and a tie to the even one. Adding 2^23 leaves it in the low bits. */
NN_INLINE nn_floats nn_nearest(nn_floats x) {
    const nn_floats shifted = nn_at_most(nn_abs(x), 8388608.0f) + 8388608.0f;
    const nn_floats size = nn_to_floats((nn_ints)shifted - 0x4b000000);
    return nn_where(x > 0.0f, size, nn_where(x < 0.0f, -size, x));
}

/* A quantised network's inputs are prepared one by one, in double. */
NN_INLINE double nn_sign_of(double x) { return (x > 0) - (x < 0); }
NN_INLINE double nn_within(double x, double low, double high) { return x < low ? low : x > high ? high : x; }
NN_INLINE double nn_on_grid(double x, double step, double low, double high) {
    return rint(nn_within(x, low, high) / step) * step;
}
/* The last of the numbers is the bias. */
NN_INLINE double nn_long_sum(const float *slots, size_t lanes, const uint32_t *from, const double *numbers, size_t terms) {
    double sum = numbers[terms];
    for (size_t k = 0; k < terms; k++) sum += numbers[k] * (double)slots[from[k] * lanes];
    return sum;
}
#define nn_in(k) ((double)((float *)x)[from[k] * lanes + lane])
#define NN_FORMULA(lane_count, start, size, sources, inputs, parameters, count, formula) \
    for (size_t n = 0, lanes = lane_count; n < size; n++) { \
        const uint32_t *from = sources + n * inputs; \
        const double *p = parameters + n * count; \
        (void)from, (void)p; \
        for (size_t lane = 0; lane < lanes; lane++) ((float *)x)[(start + n) * lanes + lane] = (float)formula; \
    }
