/* Drawing a shower. A level halves the nonzero cells along one axis, in passes that each see the earlier ones.
 *
 * Rows and columns are numbered through all fine layers. Until a cell is fine, it is known by its first row and
 * column, and its energy is kept at its anchor: its first fine cell. Each lane holds one halving. */

/* Where a coarse layer lies in the inputs, its first fine cell, and the fine rows and columns of its own. */
typedef struct {
    uint32_t branch, offset, size, width, start;
    const uint32_t *rows, *columns;
} nn_layer;

typedef struct {
    const uint32_t *rows, *columns; /* the number of each one's nn_line */
    const uint32_t *layers, *passes;
    uint32_t layer_count, pass_count;
    uint32_t starts[NN_NOT_HALVED]; /* of each pass's halvings */
} nn_level;

/* A row or a column in one level. A cell adds up its row's and its column's pass, window, marks and position. */
typedef struct {
    uint32_t pass, window, marks;
    uint32_t first, second; /* the row or the column of each half */
    float position[2];
} nn_line;

typedef struct {
    uint32_t row, column;
    float energy;
} nn_cell;

/* The nonzero cells of a coarse layer, and what the network sees of the whole layer. */
enum { NN_TOTAL, NN_LOG_TOTAL, NN_LOG_COUNT, NN_NEW_SHARE, NN_PEAK_SHARE, NN_OF_LAYER };
typedef struct {
    nn_cell *cells, *end;
    float count_at_first, of_layer[NN_OF_LAYER];
} nn_list;

typedef struct {
    const nn_line *row, *column;
    nn_list *list;
    uint32_t anchors[2];
    float energy, halves[2];
} nn_halving;

typedef struct {
    nn_floats energy, noise, position[2], of_layer[NN_OF_LAYER], window[NN_WINDOW];
} nn_lanes;

/* All the memory of a call. Only the start of each long list is ever touched, unless the shower fills the image. */
typedef struct {
    nn_floats slots[NN_SLOTS];
    nn_bits windows[NN_LANES][NN_WINDOW_ROOM / NN_LANES]; /* each lane's neighbours, as places in the image */
    nn_floats marks[NN_LANES][NN_MARKS_ROOM / NN_LANES];
    nn_lanes lanes;
    float image[1 + NN_CELLS]; /* an empty cell that stands for outside, and the absolute energy at each anchor */
    void *memory;
    const float *const *inputs;
    const float *noise; /* If it is null, the random numbers come from the stream. */
    uint64_t stream;
    nn_list lists[NN_LAYERS];
    nn_cell cells[NN_CELLS + NN_LAYERS];
    nn_halving halvings[NN_MOST_HALVINGS];
} nn_shower;
typedef char nn_the_header_states_the_memory[sizeof(nn_shower) <= NN_BYTES ? 1 : -1];

NN_INLINE nn_shower *nn_new_shower(void) {
    char *memory = (char *)malloc(sizeof(nn_shower) + 64);
    if (!memory) return NULL;
    nn_shower *shower = (nn_shower *)(void *)(memory + (64 - (uintptr_t)memory % 64));
    shower->memory = memory;
    /* Idle lanes compute with what they held last, which must be ordinary numbers. */
    shower->slots[0] = nn_all(0.0f);
    memset(shower->windows, 0, sizeof shower->windows);
    memset(shower->marks, 0, sizeof shower->marks);
    for (size_t n = 0; n < sizeof(nn_lanes) / sizeof(nn_floats); n++) ((nn_floats *)&shower->lanes)[n] = nn_all(0.5f);
    return shower;
}

NN_INLINE uint32_t nn_anchor(uint32_t row, uint32_t column) { return NN_ROW_ANCHORS[row] + NN_COLUMN_ANCHORS[column]; }
NN_INLINE float nn_within_unit(float x) { return x < 0.0f ? 0.0f : x > 1.0f ? 1.0f : x; }

/* The output function of the generator SplitMix64. */
NN_INLINE uint64_t nn_mixed(uint64_t z) {
    z = (z ^ (z >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    z = (z ^ (z >> 27)) * UINT64_C(0x94d049bb133111eb);
    return z ^ (z >> 31);
}

/* A fine cell's random number. That generator can jump to any of its outputs, so the unused ones cost nothing. */
NN_INLINE float nn_noise(const nn_shower *shower, uint32_t cell) {
    if (shower->noise) return shower->noise[cell];
    const uint64_t bits = nn_mixed(shower->stream + (cell + 1) * UINT64_C(0x9e3779b97f4a7c15));
    return (float)(int32_t)(bits >> 40) * (1.0f / 16777216);
}

/* Lists the nonzero cells of a coarse layer. */
NN_INLINE void nn_start(nn_shower *shower, size_t number, const nn_layer *layer) {
    const float *from = shower->inputs[layer->branch] + layer->offset;
    nn_list *list = shower->lists + number;
    nn_cell *end = list->cells = shower->cells + layer->start + number;
    double total = 0.0;
    for (uint32_t start = 0; start < layer->size; start += 64) {
        for (uint64_t flags = nn_hit_flags(from + start, layer->size - start, 0.0f, 0.0f); flags; flags &= flags - 1) {
            const uint32_t at = start + (uint32_t)__builtin_ctzll(flags);
            const nn_cell cell = {layer->rows[at / layer->width], layer->columns[at % layer->width], from[at]};
            shower->image[1 + nn_anchor(cell.row, cell.column)] = fabsf(cell.energy);
            total += (double)fabsf(cell.energy);
            *end++ = cell;
        }
    }
    list->end = end;
    list->count_at_first = (float)(end - list->cells);
    list->of_layer[NN_TOTAL] = (float)total;
    list->of_layer[NN_LOG_TOTAL] = total > 0.0 ? nn_within_unit(logf((float)total / NN_FAINTEST) / NN_LOG_RANGE) : 0.0f;
}

/* Moves the cells that this level halves from a layer's list to the ends of their passes, and divides them evenly. */
NN_INLINE void nn_queue(nn_shower *shower, size_t layer, const nn_level *level, const nn_line *lines,
                        nn_halving **ends) {
    nn_list *list = shower->lists + layer;
    nn_cell *kept = list->cells, *const end = list->end;
    if (kept == end) return;
    float peak = 0.0f;
    for (const nn_cell *cell = list->cells; cell < end; cell++) {
        const nn_line *row = lines + level->rows[cell->row], *column = lines + level->columns[cell->column];
        const float energy = cell->energy, size = fabsf(energy);
        const uint32_t pass = row->pass + column->pass;
        peak = size > peak ? size : peak;
        if (pass >= NN_NOT_HALVED) {
            *kept++ = *cell;
            continue;
        }
        const uint32_t first = nn_anchor(cell->row, cell->column), second = nn_anchor(row->second, column->second);
        const nn_halving halving = {row, column, list, {first, second}, energy, {0, 0}};
        *ends[pass]++ = halving;
        shower->image[1 + first] = shower->image[1 + second] = size / 2;
    }
    const float count = (float)(end - list->cells);
    list->of_layer[NN_LOG_COUNT] = nn_within_unit(logf(count) / NN_LOG_CELLS);
    list->of_layer[NN_NEW_SHARE] = nn_within_unit(1.0f - list->count_at_first / count);
    list->of_layer[NN_PEAK_SHARE] = nn_within_unit(peak / list->of_layer[NN_TOTAL]);
    list->end = kept;
}

/* Puts each halving's window, marks and own numbers into its lane. Gather instructions are no quicker than this. */
NN_INLINE void nn_read_halvings(nn_shower *shower, const nn_halving *halvings, size_t count) {
    nn_lanes *lanes = &shower->lanes;
    for (size_t lane = 0; lane < count; lane++) {
        const nn_halving *halving = halvings + lane;
        const nn_line *row = halving->row, *column = halving->column;
        const nn_bits *down = (const nn_bits *)(const void *)(NN_WINDOWS + NN_WINDOW_ROOM * row->window);
        const nn_bits *across = (const nn_bits *)(const void *)(NN_WINDOWS + NN_WINDOW_ROOM * column->window);
        const float *marks = NN_MARKS + NN_MARKS_ROOM * row->marks, *more = NN_MARKS + NN_MARKS_ROOM * column->marks;
        const uint32_t anchor = halving->anchors[0];
        NN_UNROLL for (size_t n = 0; n * NN_LANES < NN_WINDOW; n++) {
            const nn_bits at = down[n] + across[n] + (anchor + 1);
            shower->windows[lane][n] = at & ~(nn_bits)((nn_ints)at >> 31);
        }
        NN_UNROLL for (size_t n = 0; n < NN_MARKS_ROOM; n += NN_LANES)
            shower->marks[lane][n / NN_LANES] = nn_load(marks + n) + nn_load(more + n);
        ((float *)&lanes->energy)[lane] = halving->energy;
        ((float *)&lanes->noise)[lane] = nn_noise(shower, halving->anchors[1]);
        NN_UNROLL for (size_t n = 0; n < 2; n++)
            ((float *)&lanes->position[n])[lane] = row->position[n] + column->position[n];
        NN_UNROLL for (size_t n = 0; n < NN_OF_LAYER; n++)
            ((float *)&lanes->of_layer[n])[lane] = halving->list->of_layer[n];
    }
    for (size_t lane = 0; lane < count; lane += 4) {
        const uint32_t *at = (const uint32_t *)shower->windows + lane * NN_WINDOW_ROOM;
        const float *from = shower->image;
        NN_UNROLL_LONG for (size_t n = 0; n < NN_WINDOW; n++) {
            const nn_quad near = {from[at[n]], from[at[NN_WINDOW_ROOM + n]], from[at[2 * NN_WINDOW_ROOM + n]],
                                  from[at[3 * NN_WINDOW_ROOM + n]]};
            memcpy((float *)(lanes->window + n) + lane, &near, sizeof near);
        }
    }
    uint32_t starts[NN_LANES];
    NN_UNROLL for (uint32_t lane = 0; lane < NN_LANES; lane++) starts[lane] = lane * NN_MARKS_ROOM;
    NN_UNROLL for (int n = 0; n < NN_RUN_COUNT; n++)
        nn_read_run(shower->slots, (const float *)shower->marks, starts, NN_RUNS + 5 * n);
}

NN_INLINE nn_floats nn_mirrored(nn_ints along, nn_ints across, nn_floats same, nn_floats sideways, nn_floats lengthways,
                                nn_floats both) {
    return nn_where(along, nn_where(across, both, lengthways), nn_where(across, sideways, same));
}

/* SiLU for a network that rounds nothing, where a pruned one spends a third of its time. exp(-x) is 2^n 2^rest, and
 * 2^rest is up / down to 5e-7, so it shares the sigmoid's division. nn_silu is four times as precise. */
NN_INLINE nn_floats nn_quick_silu(nn_floats x) {
#if NN_LANES == 16
    const nn_floats exponent = x * -1.44269504f, n = nn_round(exponent), rest = exponent - n;
#else
    x = nn_at_least(x, -60.0f);
    const nn_floats within = nn_at_most(x, 60.0f), factor = nn_all(-1.44269504f);
    const nn_floats biased = nn_horner(within, factor, 12583039.0f), rest = nn_fma(within, factor, 12583039.0f - biased);
#endif
    const nn_floats up = nn_horner(rest + 8.677682f, rest, 25.03865f), down = nn_horner(rest - 8.677682f, rest, 25.03865f);
#if NN_LANES == 16
    return x * down / (nn_scaled(up, n) + down);
#else
    return x * down / nn_fma(up, (nn_floats)((nn_bits)biased << 23), down);
#endif
}

/* Draws log(first / second) from the network's outputs: the logits of "all to the first", "all to the second" and
 * the logistic components, then their means and log-scales. The noise chooses one, and its remainder the value. */
NN_INLINE nn_floats nn_log_ratio(const nn_floats *slots, nn_floats noise) {
    enum { CHOICES = 2 + NN_COMPONENTS };
    const uint32_t *logits = NN_OUTPUT_SLOTS, *means = logits + CHOICES, *log_scales = means + NN_COMPONENTS;
    nn_floats terms[CHOICES], top = slots[logits[0]], sum = nn_all(0.0f);
    NN_UNROLL for (size_t n = 1; n < CHOICES; n++) top = nn_max(top, slots[logits[n]]);
    NN_UNROLL for (size_t n = 0; n < CHOICES; n++)
        sum += terms[n] = nn_exp_in_range(nn_at_least(slots[logits[n]] - top, -69.0f));
    const nn_floats point = noise * sum, whole = terms[0] + terms[1];
    nn_floats start = whole, chosen_start = whole, weight = terms[2];
    nn_floats mean = slots[means[0]], log_scale = slots[log_scales[0]];
    NN_UNROLL for (size_t n = 1; n < NN_COMPONENTS; n++) {
        start += terms[1 + n];
        const nn_ints is_reached = point >= start;
        chosen_start = nn_where(is_reached, start, chosen_start);
        weight = nn_where(is_reached, terms[2 + n], weight);
        mean = nn_where(is_reached, slots[means[n]], mean);
        log_scale = nn_where(is_reached, slots[log_scales[n]], log_scale);
    }
    const nn_floats beyond = (chosen_start + weight - point) / (weight + NN_LEAST_PROBABILITY * sum);
    const nn_floats rest = nn_at_most(nn_at_least(1.0f - beyond, 1e-6f), 0.999999f);
    const nn_floats scale = nn_exp_in_range(nn_at_most(nn_at_least(log_scale, NN_LEAST_LOG_SCALE), NN_MOST_LOG_SCALE));
    const nn_floats ratio = nn_fma(scale, nn_log_in_range(rest / (1.0f - rest)), mean);
    return nn_where(point < whole, nn_where(point < terms[0], nn_all(NN_FAR), nn_all(-NN_FAR)), ratio);
}

/* The halves sum to the energy exactly: the difference of floats within a factor of two is not rounded. */
NN_INLINE void nn_divide(nn_floats ratio, nn_floats energy, nn_ints is_turned, nn_floats *first, nn_floats *second) {
    const nn_floats size = nn_abs(energy), part = size / (1.0f + nn_exp_in_range(nn_at_most(nn_abs(ratio), 60.0f)));
    nn_floats rounded = part;
    if (NN_STEP > 0.0f) rounded = nn_round(part / nn_all(NN_STEP)) * nn_all(NN_STEP);
    const nn_floats larger = (size - nn_where(part < NN_LEAST, nn_all(0.0f), rounded)) * nn_sign(energy);
    const nn_ints is_first = (ratio > 0.0f) ^ is_turned;
    *first = nn_where(is_first, larger, energy - larger);
    *second = nn_where(is_first, energy - larger, larger);
}

/* A comparison of floats would be a branch, which the processor cannot predict for a random outcome. */
NN_INLINE size_t nn_is_nonzero(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return ((bits & 0x7fffffffu) + 0x7fffffffu) >> 31;
}

/* Shows a pass's outcomes to the later passes, and lists the halves that got energy. */
NN_INLINE void nn_finish_pass(nn_shower *shower, const nn_halving *halvings, size_t count) {
    for (const nn_halving *halving = halvings; halving < halvings + count; halving++) {
        const nn_cell first = {halving->row->first, halving->column->first, halving->halves[0]};
        const nn_cell second = {halving->row->second, halving->column->second, halving->halves[1]};
        nn_cell *end = halving->list->end;
        *end = first;
        end += nn_is_nonzero(first.energy);
        *end = second;
        halving->list->end = end + nn_is_nonzero(second.energy);
        shower->image[1 + halving->anchors[0]] = fabsf(first.energy);
        shower->image[1 + halving->anchors[1]] = fabsf(second.energy);
    }
}

/* Returns the fine image, in which the cells of a negative coarse cell are negative. */
NN_INLINE const float *nn_signed_image(nn_shower *shower) {
    for (const nn_list *list = shower->lists; list < shower->lists + NN_LAYERS; list++)
        for (const nn_cell *cell = list->cells; cell < list->end; cell++)
            if (cell->energy < 0.0f) shower->image[1 + nn_anchor(cell->row, cell->column)] = cell->energy;
    return shower->image + 1;
}
