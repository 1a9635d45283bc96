/* Finding hit cells, reading their neighbours, and writing their fine cells. Each lane holds one hit cell. */

/* Memory that will be needed soon. */
typedef struct {
    uintptr_t start, end;
} nn_range;

typedef struct {
    const float *const *inputs; /* of this event */
    float *const *outputs;      /* of this event, or null to fill the list */
    uint32_t *cells;
    float *energies;
    size_t capacity, length;
    nn_floats *slots;
    nn_range *ahead; /* the range that is being fetched; an empty one ends the list */
} nn_event;

NN_INLINE nn_range nn_range_of(const float *array, size_t first, size_t count) {
    const uintptr_t start = (uintptr_t)array + sizeof(float) * first;
    const nn_range range = {start, start + sizeof(float) * count};
    return range;
}

/* The neighbours that a network reads in one layer. They lie in a box around the hit cell. */
typedef struct {
    int32_t layer_rows, layer_columns, box_rows, box_columns;
    int32_t reach; /* the cells of the flat layer that the runs span */
    int periodic_rows, periodic_columns;
    const uint32_t *runs;
    size_t run_count;
    const uint32_t *cells; /* a row and a column in the box, and a slot */
    size_t count;
    int is_written_out; /* whether each run gets code of its own */
} nn_window;

/* How a layer's inputs relate to its energies. An input from `low` to `high` counts as empty. */
typedef struct {
    float gain, pedestal, low, high;
    float error, relative_error; /* of a hit's measured energy */
    int is_signed;               /* If not, a negative energy is noise. */
} nn_calibration;

NN_INLINE nn_floats nn_measured(nn_floats inputs, const nn_calibration *layer) {
    return (inputs - layer->pedestal) * layer->gain;
}

NN_INLINE nn_floats nn_corrected(nn_floats measured, nn_floats correction, const nn_calibration *layer) {
    const nn_floats size = nn_abs(measured);
    return nn_sign(measured) * nn_relu(size + (layer->error + layer->relative_error * size) * correction);
}

typedef void nn_head(nn_event *event, const uint32_t *cells, size_t count);

/* Calls the head on a layer's hit cells, a vector at a time. Idle lanes repeat the last cell. */
NN_KERNEL void nn_each_hit(nn_event *event, const float *layer, size_t size, const nn_calibration *calibration,
                           nn_head *head) {
    const float low = calibration->low, high = calibration->high;
    enum { ENOUGH = 256 };
    uint32_t found[ENOUGH + 64 + NN_LANES];
    size_t count = 0;
    for (size_t start = 0; start < size; start += 64) {
        for (uint64_t flags = nn_hit_flags(layer + start, size - start, low, high); flags; flags &= flags - 1)
            found[count++] = (uint32_t)start + (uint32_t)__builtin_ctzll(flags);
        if (count >= ENOUGH) {
            for (size_t done = 0; done < ENOUGH; done += NN_LANES) head(event, found + done, NN_LANES);
            count -= ENOUGH;
            memcpy(found, found + ENOUGH, count * sizeof *found);
        }
    }
    if (!count) return;
    for (size_t lane = 0; lane < NN_LANES; lane++) found[count + lane] = found[count - 1];
    for (size_t done = 0; done < count; done += NN_LANES)
        head(event, found + done, count - done < NN_LANES ? count - done : NN_LANES);
}

NN_INLINE int32_t nn_wrapped(int32_t position, int32_t size) { return (position % size + size) % size; }

/* For one cell whose box crosses an edge of the layer. `lane` is its lane of slot 0. */
NN_KERNEL void nn_read_at_edge(float *lane, const float *layer, const nn_window *window, float empty,
                               int32_t top, int32_t left) {
    const int32_t rows = window->layer_rows, columns = window->layer_columns;
    const uint32_t *cell = window->cells;
    for (size_t n = window->count; n; n--, cell += 3) {
        int32_t row = top + (int32_t)cell[0], column = left + (int32_t)cell[1];
        if (window->periodic_rows) row = nn_wrapped(row, rows);
        if (window->periodic_columns) column = nn_wrapped(column, columns);
        const int inside = ((uint32_t)row < (uint32_t)rows) & ((uint32_t)column < (uint32_t)columns);
        const float value = layer[(row * columns + column) & -inside];
        lane[cell[2] * NN_LANES] = inside ? value : empty;
    }
}

/* `top` and `left` are each lane's corner of the box. A cell outside the layer holds `empty`. */
NN_INLINE void nn_read_window(nn_floats *slots, const float *layer, const nn_window *window, float empty,
                              nn_ints top, nn_ints left, size_t count) {
    const int32_t rows = window->layer_rows, columns = window->layer_columns;
    const nn_ints corner = top * columns + left;
    const nn_ints inside = (top >= 0) & (top <= rows - window->box_rows) & (left >= 0)
                           & (left <= columns - window->box_columns) & (corner <= rows * columns - window->reach);
    const nn_ints safe = corner & inside;
    uint32_t at[NN_LANES];
    memcpy(at, &safe, sizeof at);
    if (window->reach > rows * columns) {
        for (size_t n = 0; n < window->count; n++) slots[window->cells[3 * n + 2]] = nn_all(0.0f);
    } else if (window->is_written_out) {
        NN_UNROLL_LONG for (size_t n = 0; n < window->run_count; n++)
            nn_read_run(slots, layer, at, window->runs + 5 * n);
    } else {
        nn_read_runs(slots, layer, at, window->runs, window->run_count);
    }
    for (uint32_t edge = ~nn_flags(inside) & ((1u << count) - 1); edge; edge &= edge - 1) {
        const int lane = __builtin_ctz(edge);
        nn_read_at_edge((float *)slots + lane, layer, window, empty, top[lane], left[lane]);
    }
}

/* Turns neighbours into their features. `is_rounded` says that the network rounds these, so that their last digit
 * counts. The arithmetic here leaves the memory idle, so each step also fetches a line that is needed later. */
NN_INLINE void nn_relate(nn_event *event, size_t first, size_t count, const nn_calibration *layer, nn_floats own,
                         int is_rounded) {
    nn_floats *neighbours = event->slots + first;
    const nn_floats inverse = 1.0f / own;
    const uintptr_t ahead = event->ahead->start, step = ahead < event->ahead->end ? 64 : 0;
    event->ahead->start += step * count;
    if (step && event->ahead->start >= event->ahead->end) event->ahead++;
    for (size_t n = 0; n < count; n++) {
        __builtin_prefetch((const void *)(ahead + n * step), 0, 2);
        const nn_floats energy = nn_measured(neighbours[n], layer);
        const nn_floats size = layer->is_signed ? nn_abs(energy) : nn_relu(energy);
        if (is_rounded) neighbours[n] = nn_sqrt(size / (size + own));
        else neighbours[n] = nn_root_of_share(size, inverse);
    }
}

NN_INLINE nn_floats nn_flag_of_ring(nn_bits column, uint32_t ring) {
    return nn_where((nn_ints)(column == ring), nn_all(1.0f), nn_all(0.0f));
}

/* Writes the terms of the logits' softmax, and returns their sum. None is so small that it slows a product. */
NN_INLINE nn_floats nn_softmax_terms(nn_floats *terms, const nn_floats *slots, const uint32_t *logits, size_t count) {
    nn_floats top = slots[logits[0]], other_top = slots[logits[count - 1]], sum = nn_all(0.0f);
    if (count == 1) return terms[0] = nn_all(1.0f);
    for (size_t n = 1; n + 1 < count; n += 2) {
        top = nn_max(top, slots[logits[n]]);
        other_top = nn_max(other_top, slots[logits[n + 1]]);
    }
    top = nn_max(top, other_top);
    for (size_t n = 0; n < count; n++) sum += terms[n] = nn_exp_in_range(nn_at_least(slots[logits[n]] - top, -69.0f));
    return sum;
}

NN_INLINE void nn_append(nn_event *event, uint32_t cell, float energy) {
    if (event->length < event->capacity) {
        event->cells[event->length] = cell;
        event->energies[event->length] = energy;
    }
    event->length++;
}

/* Where a fine layer lies, and the slot at which the shares of a block in it start. */
typedef struct {
    size_t branch, offset;
    uint32_t start, columns, down, across, shares;
} nn_block;

/* Writes one row of each lane's block. An idle lane repeats a cell with other numbers, so it must go first. */
NN_INLINE void nn_write_row(float *to, const uint32_t *at, const nn_floats *shares, nn_floats energy, size_t across) {
    for (; across >= 4; across -= 4, shares += 4, to += 4) {
        nn_floats quads[4];
        nn_transpose(quads, shares[0] * energy, shares[1] * energy, shares[2] * energy, shares[3] * energy);
        NN_UNROLL for (size_t lane = NN_LANES; lane > 0; lane--)
            memcpy(to + at[lane - 1], (const float *)(quads + (lane - 1) % 4) + (lane - 1) / 4 * 4, 4 * sizeof(float));
    }
    for (; across; across--, shares++, to++) {
        const nn_floats fine = *shares * energy;
        NN_UNROLL for (size_t lane = NN_LANES; lane > 0; lane--) to[at[lane - 1]] = fine[lane - 1];
    }
}

NN_INLINE void nn_write_blocks(nn_event *event, const nn_block *block, nn_bits row, nn_bits column,
                               nn_floats energy, size_t count) {
    const nn_bits corner = row * (block->down * block->columns) + column * block->across;
    const nn_floats *shares = event->slots + block->shares;
    uint32_t at[NN_LANES];
    memcpy(at, &corner, sizeof at);
    if (event->outputs) {
        float *to = event->outputs[block->branch] + block->offset;
        for (size_t down = 0; down < block->down; down++)
            nn_write_row(to + down * block->columns, at, shares + down * block->across, energy, block->across);
        return;
    }
    nn_event list = *event;
    for (uint32_t down = 0; down < block->down; down++) {
        for (uint32_t across = 0; across < block->across; across++) {
            const uint32_t place = block->start + down * block->columns + across;
            const nn_floats fine = *shares++ * energy;
            for (size_t lane = 0; lane < count; lane++) nn_append(&list, place + at[lane], fine[lane]);
        }
    }
    event->length = list.length;
}

/* The same for a layer whose edge cuts off the blocks of its last column. */
NN_INLINE void nn_write_short_blocks(nn_event *event, const nn_block *block, nn_bits row, nn_bits column,
                                     nn_floats energy, size_t count) {
    const nn_bits left = column * block->across, corner = row * (block->down * block->columns) + left;
    const nn_floats *shares = event->slots + block->shares;
    for (uint32_t down = 0; down < block->down; down++) {
        for (uint32_t across = 0; across < block->across; across++) {
            const nn_floats fine = *shares++ * energy;
            for (size_t lane = 0; lane < count; lane++) {
                const uint32_t cell = corner[lane] + down * block->columns + across;
                if (left[lane] + across >= block->columns) continue;
                if (event->outputs) event->outputs[block->branch][block->offset + cell] = fine[lane];
                else nn_append(event, block->start + cell, fine[lane]);
            }
        }
    }
}

/* Lists a layer that is already fine. */
NN_KERNEL void nn_list_layer(nn_event *event, const float *layer, size_t size, uint32_t first) {
    nn_event list = *event;
    for (size_t start = 0; start < size; start += 64) {
        for (uint64_t flags = nn_hit_flags(layer + start, size - start, 0.0f, 0.0f); flags; flags &= flags - 1) {
            const size_t cell = start + (size_t)__builtin_ctzll(flags);
            nn_append(&list, first + (uint32_t)cell, layer[cell]);
        }
    }
    event->length = list.length;
}
