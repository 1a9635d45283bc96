/* What the programs for calorimeter cells share. */

/* A bit for each hit cell among the next 64, or among those that are left. */
NN_INLINE uint64_t nn_hit_flags(const float *cells, size_t left, float low, float high) {
    uint64_t flags = 0;
    if (left >= 64) {
        /* Short layers end before the processor would read ahead by itself. A prefetch cannot fault. */
        NN_UNROLL for (size_t n = 0; n < 64; n += 16)
            __builtin_prefetch((const void *)((uintptr_t)(cells + n) + 3072));
        NN_UNROLL for (size_t n = 0; n < 64; n += NN_LANES) {
            const nn_floats x = nn_load(cells + n);
            flags |= (uint64_t)nn_flags((x >= low) & (x <= high)) << n;
        }
        flags = ~flags;
    } else {
        for (size_t n = 0; n < left; n++) flags |= (uint64_t)!(cells[n] >= low && cells[n] <= high) << n;
    }
    return flags;
}

/* sqrt(size / (size + own)), given 1 / own, by one step of Newton's method. A division and a root take twice as long. */
NN_INLINE nn_floats nn_root_of_share(nn_floats size, nn_floats inverse) {
    const nn_floats ratio = nn_at_most(nn_fma(size, inverse, nn_all(1e-18f)), 1e18f);
    const nn_floats scale = nn_rough_rsqrt(nn_fma(ratio, ratio, ratio)), root = ratio * scale;
    return root * nn_fma(root + scale, -0.5f * root, nn_all(1.5f));
}
