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
NN_INLINE nn_floats nn_leaky_relu(nn_floats x, float slope) { return nn_where(x > 0.0f, x, x * slope); }
NN_INLINE nn_floats nn_hardsigmoid(nn_floats x) { return nn_at_most(nn_relu(x + 3.0f), 6.0f) / 6.0f; }
NN_INLINE nn_floats nn_hardswish(nn_floats x) { return x * nn_hardsigmoid(x); }

/* A sparse network spends much of its time here. exp(-x) is 2^n 2^rest, where adding 1.5 * 2^23 + 127 leaves the
 * exponent of 2^n in the low bits, and a polynomial fits 2^rest to 1e-7. Below -60 the result stays at -5e-25. */
NN_INLINE nn_floats nn_silu(nn_floats x) {
    const nn_floats above = nn_at_least(x, -60.0f), within = nn_at_most(above, 60.0f), factor = nn_all(-1.44269504f);
    const nn_bits exponent = (nn_bits)nn_horner(within, factor, 12583039.0f);
    const nn_floats rest = nn_fma(within, factor, 12583039.0f - (nn_floats)exponent);
    nn_floats sum = nn_horner(nn_all(0.00132647269f), rest, 0.00967151266f);
    sum = nn_horner(sum, rest, 0.0555073374f);
    sum = nn_horner(sum, rest, 0.240222421f);
    sum = nn_horner(sum, rest, 0.693146978f);
    return above / nn_horner(nn_horner(sum, rest, 1.0f), (nn_floats)(exponent << 23), 1.0f);
}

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

/* For the x of a softmax, which is at most 0. A share under exp(-80) becomes zero. */
NN_INLINE nn_floats nn_share(nn_floats x) {
    return nn_where(x < -80.0f, nn_all(0.0f), nn_exp_in_range(nn_at_least(x, -80.0f)));
}

NN_INLINE nn_floats nn_flag(nn_ints mask) { return (nn_floats)(mask & (nn_ints)nn_all(1.0f)); }
NN_INLINE nn_floats nn_floor(nn_floats x) { return nn_round(x) - nn_flag(nn_round(x) > x); }
NN_INLINE nn_floats nn_ceil(nn_floats x) { return -nn_floor(-x); }
NN_INLINE nn_floats nn_trunc(nn_floats x) { return nn_where(x < 0.0f, nn_ceil(x), nn_floor(x)); }
NN_INLINE nn_floats nn_maximum(nn_floats a, nn_floats b) { return nn_where(a == a, nn_max(a, b), a); }
NN_INLINE nn_floats nn_minimum(nn_floats a, nn_floats b) { return nn_where(a == a, nn_min(a, b), a); }

/* The maths library computes these, a lane at a time. */
#define NN_EACH_LANE(x, value) \
    for (size_t lane = 0; lane < sizeof x / sizeof x[0]; lane++) x[lane] = value; \
    return x;
NN_INLINE nn_floats nn_sin(nn_floats x) { NN_EACH_LANE(x, sinf(x[lane])) }
NN_INLINE nn_floats nn_cos(nn_floats x) { NN_EACH_LANE(x, cosf(x[lane])) }
NN_INLINE nn_floats nn_tan(nn_floats x) { NN_EACH_LANE(x, tanf(x[lane])) }
NN_INLINE nn_floats nn_asin(nn_floats x) { NN_EACH_LANE(x, asinf(x[lane])) }
NN_INLINE nn_floats nn_acos(nn_floats x) { NN_EACH_LANE(x, acosf(x[lane])) }
NN_INLINE nn_floats nn_atan(nn_floats x) { NN_EACH_LANE(x, atanf(x[lane])) }
NN_INLINE nn_floats nn_erf(nn_floats x) { NN_EACH_LANE(x, erff(x[lane])) }
NN_INLINE nn_floats nn_atan2(nn_floats a, nn_floats b) { NN_EACH_LANE(a, atan2f(a[lane], b[lane])) }
NN_INLINE nn_floats nn_pow(nn_floats a, nn_floats b) { NN_EACH_LANE(a, powf(a[lane], b[lane])) }

/* An entry of a table, or NaN for a position beyond it. If it `wraps`, a negative position counts from the end. */
NN_INLINE float nn_entry(const float *table, float position, int32_t length, int wraps) {
    if (wraps && position < 0.0f) position += (float)length;
    return position >= 0.0f && position < (float)length ? table[(int32_t)position] : NAN;
}
