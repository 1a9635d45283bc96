/* Finding hit cells, reading their neighbours, and writing their fine cells. Each lane holds one hit cell. */

typedef struct {
    const float *const *inputs; /* of this event */
    float *const *outputs;      /* of this event, or null to fill the list */
    uint32_t *cells;
    float *energies;
    size_t capacity, length;
    nn_floats *slots;
} nn_event;

/* The neighbours that a network reads in one layer. They lie in a box around the hit cell. */
typedef struct {
    int32_t layer_rows, layer_columns, box_rows, box_columns;
    int32_t reach; /* the cells of the flat layer that the runs span */
    int periodic_rows, periodic_columns;
    const uint32_t *runs;
    size_t run_count;
    const uint32_t *cells; /* a row and a column in the box, and a slot */
    size_t count;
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

/* A bit for each hit cell among the next 64, or among those that are left. */
NN_INLINE uint64_t nn_hit_flags(const float *cells, size_t left, float low, float high) {
    uint64_t flags = 0;
    if (left >= 64) {
        /* Short layers end before the processor would read ahead by itself. A prefetch cannot fault. */
        NN_UNROLL for (size_t n = 0; n < 64; n += 16)
            __builtin_prefetch((const void *)((uintptr_t)(cells + n) + 3072));
        NN_UNROLL for (size_t n = 0; n < 64; n += NN_LANES) {
            const nn_floats x = nn_load(cells + n);
            flags |= (uint64_t)nn_flags(~((x >= low) & (x <= high))) << n;
        }
    } else {
        for (size_t n = 0; n < left; n++) flags |= (uint64_t)!(cells[n] >= low && cells[n] <= high) << n;
    }
    return flags;
}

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
    if (window->reach <= rows * columns) nn_read_runs(slots, layer, at, window->runs, window->run_count);
    else for (size_t n = 0; n < window->count; n++) slots[window->cells[3 * n + 2]] = nn_all(0.0f);
    for (uint32_t edge = ~nn_flags(inside) & ((1u << count) - 1); edge; edge &= edge - 1) {
        const int lane = __builtin_ctz(edge);
        nn_read_at_edge((float *)slots + lane, layer, window, empty, top[lane], left[lane]);
    }
}

/* Turns neighbours into their features. */
NN_INLINE void nn_relate(nn_floats *neighbours, size_t count, const nn_calibration *layer, nn_floats own) {
    for (size_t n = 0; n < count; n++) {
        const nn_floats energy = nn_measured(neighbours[n], layer);
        const nn_floats size = layer->is_signed ? nn_abs(energy) : nn_relu(energy);
        neighbours[n] = nn_sqrt(size / (size + own));
    }
}

NN_INLINE void nn_append(nn_event *event, uint32_t cell, float energy) {
    if (event->length < event->capacity) {
        event->cells[event->length] = cell;
        event->energies[event->length] = energy;
    }
    event->length++;
}

/* Where a fine layer lies, and which slots hold the shares of a block in it. */
typedef struct {
    size_t branch, offset;
    uint32_t start, columns, down, across;
    const uint32_t *shares;
} nn_block;

NN_INLINE void nn_write_blocks(nn_event *event, const nn_block *block, nn_bits row, nn_bits column,
                               nn_floats energy, size_t count) {
    const nn_bits corner = row * (block->down * block->columns) + column * block->across;
    const uint32_t *share = block->shares;
    for (uint32_t down = 0; down < block->down; down++) {
        for (uint32_t across = 0; across < block->across; across++) {
            const uint32_t place = down * block->columns + across;
            const nn_floats fine = event->slots[*share++] * energy;
            if (event->outputs) {
                float *to = event->outputs[block->branch] + block->offset + place;
                for (size_t lane = 0; lane < count; lane++) to[corner[lane]] = fine[lane];
            } else {
                nn_event list = *event;
                for (size_t lane = 0; lane < count; lane++)
                    nn_append(&list, block->start + place + corner[lane], fine[lane]);
                event->length = list.length;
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
