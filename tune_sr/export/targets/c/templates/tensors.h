/* Columns. A column holds one quantity for all rows of an event: for its particles, or for its pixels.
 *
 * All columns lie in `work`, and their tables hold places in it. A column's length is a multiple of 16. */

#define NN_AT(place) (*(nn_floats *)(place))

NN_INLINE void nn_read_input(float *to, const float *from, size_t size, size_t room) {
    memset(to + size, 0, sizeof(float) * (room - size));
    memcpy(to, from, sizeof(float) * size);
}

/* A run is a place and a length. */
NN_INLINE void nn_write_output(float *to, const float *work, const uint32_t *runs, size_t count) {
    for (; count; count--, to += runs[1], runs += 2) {
        if (runs[1] == 1) *to = work[runs[0]];
        else memcpy(to, work + runs[0], sizeof(float) * runs[1]);
    }
}

/* Returns the number of live rows, which is at least `live`. In these columns, all later rows equal the last
 * live one. */
NN_INLINE size_t nn_live_rows(const float *work, const uint32_t *columns, size_t count, size_t rows, size_t live) {
    for (size_t row = (rows - 1) / NN_LANES * NN_LANES; live < rows && row + NN_LANES >= live; row -= NN_LANES) {
        nn_ints differences = {0};
        for (size_t n = 0; n < count; n++) {
            const float *column = work + columns[n];
            differences |= (nn_ints)nn_load(column + row) ^ (nn_ints)nn_all(column[rows - 1]);
        }
        uint32_t flags = nn_flags(differences != 0);
        if (rows - row < NN_LANES) flags &= (1u << (rows - row)) - 1;
        if (flags) {
            const size_t found = row + 33 - (size_t)__builtin_clz(flags);
            return found > live ? found : live;
        }
        if (!row) break;
    }
    return live < rows ? live : rows;
}

/* Returns 1 if the last row of all these columns holds the fill value, and otherwise 0. */
NN_INLINE size_t nn_ends_in(const float *work, const uint32_t *columns, size_t count, size_t rows, float fill) {
    size_t is_fill = 1;
    for (size_t n = 0; n < count; n++) is_fill &= work[columns[n] + rows - 1] == fill;
    return is_fill;
}

/* Repeats the last live row of columns, along both axes of a column of pairs. */
NN_KERNEL void nn_complete(float *column, size_t count, size_t pitch, size_t live_terms, size_t live_rows,
                           size_t terms, size_t rows) {
    const size_t width = (rows + 15) / 16 * 16, done = (live_rows + NN_LANES - 1) / NN_LANES * NN_LANES;
    for (; count; count--, column += pitch) {
        for (float *line = column; line < column + live_terms * width; line += width)
            for (size_t row = done; row < width; row += NN_LANES) NN_AT(line + row) = nn_all(line[live_rows - 1]);
        for (size_t row = live_terms * width; row < terms * width; row += NN_LANES)
            NN_AT(column + row) = NN_AT(column + row - width);
    }
}

/* How often each lane's row counts: the last live one for all that follow it, and those not at all. */
NN_INLINE nn_floats nn_times(size_t first, size_t live, size_t rows) {
    static const float lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const nn_floats left = (float)(int32_t)(live - first) - nn_load(lanes);
    return nn_where(left == 1.0f, nn_all((float)(int32_t)(rows - live + 1)), nn_flag(left > 0.0f));
}

NN_INLINE void nn_add_term(nn_floats *total, nn_floats term, nn_floats times) {
    *total = nn_fma(nn_where(times > 0.0f, term, nn_all(0.0f)), times, *total);
}

NN_INLINE void nn_keep_larger(nn_floats *total, nn_floats term, nn_floats times) {
    *total = nn_where(times > 0.0f, nn_maximum(*total, term), *total);
}

NN_INLINE nn_floats nn_join(nn_floats a, nn_floats b, int is_sum) {
    if (is_sum) return a + b;
    return nn_maximum(a, b);
}

/* Writes the sum or the maximum of each vector's lanes, for a multiple of four vectors. */
NN_INLINE void nn_join_lanes(float *to, const nn_floats *totals, size_t count, int is_sum) {
    for (size_t n = 0; n < count; n += 4) {
        const nn_floats *x = totals + n;
        const nn_floats even = nn_join(nn_low(x[0], x[2]), nn_high(x[0], x[2]), is_sum);
        const nn_floats odd = nn_join(nn_low(x[1], x[3]), nn_high(x[1], x[3]), is_sum);
        nn_floats quads = nn_join(nn_low(even, odd), nn_high(even, odd), is_sum);
        NN_UNROLL for (int lanes = NN_LANES / 2; lanes >= 4; lanes /= 2)
            quads = nn_join(quads, nn_upper(quads, lanes), is_sum);
        memcpy(to + n, &quads, 4 * sizeof(float));
    }
}

/* A pair is the place of a new column, and that of its sources. Each 16 floats take `count` loads, each with
 * its start and the flags of the lanes that it fills. A load takes every float, or every second one. */
NN_INLINE void nn_copy_vectors(float *work, const uint32_t *pairs, size_t columns, size_t size,
                               const int32_t *loads, size_t count, size_t step) {
    for (; columns; columns--, pairs += 2) {
        const int32_t *load = loads;
        float *to = work + pairs[0];
        const float *sources = work + pairs[1];
        for (size_t block = 0; block < size; block += 16, load += 2 * count) {
            NN_UNROLL for (size_t lane = 0; lane < 16; lane += NN_LANES) {
                nn_ints bits = {0};
                NN_UNROLL for (size_t n = 0; n < count; n++) {
                    const float *from = sources + load[2 * n] + lane * step;
                    nn_floats x = nn_load(from);
                    if (step == 2) x = nn_evens(x, nn_load(from + NN_LANES));
                    bits |= (nn_ints)nn_only((uint32_t)load[2 * n + 1] >> lane, x);
                }
                NN_AT(to + block + lane) = (nn_floats)bits;
            }
        }
    }
}

/* A float whose source is -1 becomes zero. */
NN_KERNEL void nn_copy_floats(float *work, const uint32_t *pairs, size_t columns, size_t size,
                              const int32_t *sources) {
    for (; columns; columns--, pairs += 2) {
        const float *from = work + pairs[1];
        for (size_t row = 0; row < size; row += NN_LANES) {
            nn_ints places;
            nn_floats x = {0};
            memcpy(&places, sources + row, sizeof places);
            NN_UNROLL for (size_t lane = 0; lane < NN_LANES; lane++) x[lane] = from[sources[row + lane]];
            NN_AT(work + pairs[0] + row) = nn_where(places >= 0, x, nn_all(0.0f));
        }
    }
}

/* Copies fields of a table with so many rows of `width` floats. The equal rows at its end are read only once. */
NN_KERNEL void nn_copy_fields(float *work, const uint32_t *pairs, size_t columns, size_t size, size_t first,
                              size_t last, size_t width, size_t rows) {
    size_t end = last + 1 - width; /* From here on, each float equals the one in the next row. */
    while (end >= first + NN_LANES) {
        const float *floats = work + end - NN_LANES;
        if (nn_flags((nn_ints)nn_load(floats) != (nn_ints)nn_load(floats + width))) break;
        end -= NN_LANES;
    }
    const size_t live = (end - first + width - 1) / width;
    for (; columns; columns--, pairs += 2) {
        const float *from = work + pairs[1];
        float *to = work + pairs[0];
        size_t row = 0;
        for (; row < live && row + NN_LANES <= rows; row += NN_LANES) {
            nn_floats x = {0};
            NN_UNROLL for (size_t lane = 0; lane < NN_LANES; lane++) x[lane] = from[(row + lane) * width];
            NN_AT(to + row) = x;
        }
        for (size_t rest = row; rest < size; rest += NN_LANES) NN_AT(to + rest) = nn_all(from[(rows - 1) * width]);
        for (; row < live; row++) to[row] = from[row * width];
    }
}

/* Computes so many vectors of all units, in groups. A group has its biases and then its weights in `numbers`.
 * `places` has the number of its steps, the input of each step for each unit or for all, and its outputs. */
NN_INLINE void nn_convolve(float *work, size_t groups, const float *numbers, const uint32_t *places, int relu,
                           size_t units, size_t inputs, size_t vectors) {
    for (; groups; groups--, places += units) {
        nn_floats sums[4][4];
        NN_UNROLL for (size_t unit = 0; unit < units; unit++) {
            NN_UNROLL for (size_t n = 0; n < vectors; n++) sums[unit][n] = nn_all(numbers[unit]);
        }
        numbers += units;
        for (uint32_t left = *places++; left; left--, numbers += units, places += inputs) {
            NN_UNROLL for (size_t unit = 0; unit < units; unit++) {
                const float *from = work + places[unit % inputs];
                NN_UNROLL for (size_t n = 0; n < vectors; n++)
                    sums[unit][n] = nn_fma(nn_all(numbers[unit]), nn_load(from + n * NN_LANES), sums[unit][n]);
            }
        }
        NN_UNROLL for (size_t unit = 0; unit < units; unit++) {
            nn_floats *to = &NN_AT(work + places[unit]);
            NN_UNROLL for (size_t n = 0; n < vectors; n++) to[n] = relu ? nn_relu(sums[unit][n]) : sums[unit][n];
        }
    }
}

#define NN_CONVOLUTION(name, units, inputs, vectors) \
    NN_KERNEL void name(float *work, size_t size, size_t groups, const float *numbers, const uint32_t *places, \
                        int relu) { \
        size_t row = 0; \
        for (; row + vectors * NN_LANES <= size; row += vectors * NN_LANES) \
            nn_convolve(work + row, groups, numbers, places, relu, units, inputs, vectors); \
        for (; row < size; row += NN_LANES) nn_convolve(work + row, groups, numbers, places, relu, units, inputs, 1); \
    }
NN_CONVOLUTION(nn_sparse_convolution, 2, 2, 4)
NN_CONVOLUTION(nn_dense_convolution, 4, 1, (NN_LANES == 16 ? 4 : 2))

/* A row's table starts at `starts[row]`. That is -1 for the rows that only fill the column up. */
NN_KERNEL void nn_look_up(float *to, const float *table, const float *positions, const int32_t *starts, size_t size,
                          int32_t length, int wraps) {
    for (size_t row = 0; row < size; row++)
        to[row] = starts[row] < 0 ? 0.0f : nn_entry(table + starts[row], positions[row], length, wraps);
}

/* Writes the positions of the `count` largest values of each list, the largest first, and the earlier of equal
 * ones. NaN counts as the largest, as in torch. */
NN_KERNEL void nn_rank(float *to, const float *values, size_t lists, size_t pitch, size_t length, size_t count,
                       size_t room) {
    memset(to, 0, sizeof(float) * room);
    for (; lists; lists--, to += count, values += pitch) {
        for (size_t next = 0; next < length; next++) {
            const float value = values[next];
            size_t place = next < count ? next : count;
            for (; place; place--) {
                const float ahead = values[(int32_t)to[place - 1]];
                if (ahead >= value || ahead != ahead) break;
                if (place < count) to[place] = to[place - 1];
            }
            if (place < count) to[place] = (float)(int32_t)next;
        }
    }
}
