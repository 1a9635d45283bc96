/* Layers. Every unit of the network has a slot, and slot 0 holds zero.
 *
 * A slot is a vector with one event or one hit cell in each lane. The kernels that end in _single serve one
 * event, and their slots are floats. A layer's own slots start at `to`, and are padded to a multiple of 16. */

/* Weights in panels of 16 units: 16 biases, then 16 weights for each source. */
NN_KERNEL void nn_dense(nn_floats *slots, size_t to, size_t units, const float *panels, const uint32_t *sources,
                        size_t count, int relu) {
    enum { TILE = NN_LANES == 16 ? 16 : 8 }; /* sums that stay in registers */
    for (size_t first = 0; first < units; first += TILE) {
        const float *weights = panels + first / 16 * 16 * (count + 1) + first % 16;
        nn_floats sums[TILE];
        NN_UNROLL for (size_t n = 0; n < TILE; n++) sums[n] = nn_all(weights[n]);
        for (size_t source = 0; source < count; source++) {
            const nn_floats x = slots[sources[source]];
            weights += 16;
            NN_UNROLL for (size_t n = 0; n < TILE; n++) sums[n] = nn_fma(nn_all(weights[n]), x, sums[n]);
        }
        NN_UNROLL for (size_t n = 0; n < TILE; n++) slots[to + first + n] = relu ? nn_relu(sums[n]) : sums[n];
    }
}

NN_KERNEL void nn_dense_single(float *slots, size_t to, size_t units, const float *panels,
                               const uint32_t *sources, size_t count) {
    enum { PARTS = 16 / NN_LANES, WAYS = 8 / PARTS }; /* eight sums, so that none waits for its last step */
    for (size_t first = 0; first < units; first += 16, panels += 16 * (count + 1)) {
        nn_floats sums[8];
        size_t source = 0;
        NN_UNROLL for (size_t n = 0; n < 8; n++) sums[n] = nn_all(0.0f);
        for (; source + WAYS <= count; source += WAYS) {
            NN_UNROLL for (size_t n = 0; n < 8; n++) {
                const nn_floats weights = nn_load(panels + 16 * (source + 1) + n * NN_LANES);
                sums[n] = nn_fma(weights, nn_all(slots[sources[source + n / PARTS]]), sums[n]);
            }
        }
        NN_UNROLL for (size_t part = 0; part < PARTS; part++) {
            const float *weights = panels + part * NN_LANES;
            nn_floats sum = nn_load(weights);
            NN_UNROLL for (size_t way = 0; way < WAYS; way++) sum += sums[way * PARTS + part];
            for (size_t rest = 0; rest < count % WAYS; rest++)
                sum = nn_fma(nn_load(weights + 16 * (source + rest + 1)), nn_all(slots[sources[source + rest]]), sum);
            ((nn_floats *)(slots + to + first))[part] = sum;
        }
    }
}

/* Weights in groups of four units: four biases, then `length` times a weight and a source for each unit. */
NN_KERNEL void nn_sparse(nn_floats *slots, size_t to, size_t units, const float *weights,
                         const uint32_t *sources, const uint32_t *lengths, int relu) {
    for (size_t first = 0; first < units; first += 4) {
        nn_floats sums[4];
        NN_UNROLL for (size_t n = 0; n < 4; n++) sums[n] = nn_all(weights[n]);
        weights += 4;
        for (uint32_t left = *lengths++; left; left--, weights += 4, sources += 4) {
            NN_UNROLL for (size_t n = 0; n < 4; n++)
                sums[n] = nn_fma(nn_all(weights[n]), slots[sources[n]], sums[n]);
        }
        NN_UNROLL for (size_t n = 0; n < 4; n++) slots[to + first + n] = relu ? nn_relu(sums[n]) : sums[n];
    }
}

NN_KERNEL void nn_sparse_single(float *slots, size_t to, size_t units, const float *weights,
                                const uint32_t *sources, const uint32_t *lengths) {
    for (size_t first = 0; first < units; first += 4) {
        nn_quad sums, factors;
        memcpy(&sums, weights, sizeof sums);
        weights += 4;
        for (uint32_t left = *lengths++; left; left--, weights += 4, sources += 4) {
            const nn_quad x = {slots[sources[0]], slots[sources[1]], slots[sources[2]], slots[sources[3]]};
            memcpy(&factors, weights, sizeof factors);
            sums += factors * x;
        }
        memcpy(slots + to + first, &sums, sizeof sums);
    }
}

/* With `logarithm`, log_softmax. A share under exp(-80) becomes zero. */
NN_KERNEL void nn_softmax(nn_floats *x, size_t units, int logarithm) {
    nn_floats top = x[0], sum = nn_all(0.0f);
    for (size_t n = 1; n < units; n++) top = nn_max(top, x[n]);
    for (size_t n = 0; n < units; n++) {
        const nn_floats below = x[n] - top;
        const nn_floats power = nn_share(below);
        x[n] = logarithm ? below : power;
        sum += power;
    }
    if (logarithm) {
        const nn_floats shift = nn_log(sum);
        for (size_t n = 0; n < units; n++) x[n] -= shift;
    } else {
        const nn_floats factor = 1.0f / sum;
        for (size_t n = 0; n < units; n++) x[n] *= factor;
    }
}

NN_KERNEL void nn_softmax_single(float *x, size_t units, int logarithm) {
    float top = x[0], sum = 0.0f;
    for (size_t n = 1; n < units; n++) top = x[n] > top ? x[n] : top;
    for (size_t n = 0; n < units; n++) {
        const float below = x[n] - top, power = below < -80.0f ? 0.0f : expf(below);
        x[n] = logarithm ? below : power;
        sum += power;
    }
    for (size_t n = 0; n < units; n++) x[n] = logarithm ? x[n] - logf(sum) : x[n] / sum;
}

/* Each unit is an entry of its own table, at the position that its source holds. Slots have `lanes` floats. */
NN_KERNEL void nn_entries(float *slots, size_t lanes, size_t to, size_t units, const uint32_t *sources,
                          const float *tables, int32_t length, int wraps) {
    for (size_t unit = 0; unit < units; unit++, tables += length)
        for (size_t lane = 0; lane < lanes; lane++)
            slots[(to + unit) * lanes + lane] = nn_entry(tables, slots[sources[unit] * lanes + lane], length, wraps);
}
