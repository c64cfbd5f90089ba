// The kernels for one instruction set. The including file defines LANES, TARGET, INTRINSIC,
// KERNEL and NAME.

#include "vectors.h"
// Each of these builds on those above it.
#include "measure.h"
#include "pack.h"
#include "multiply.h"
#include "scan.h"

enum { MOST_SLABS = 4 };

// A small triangle stays in cache from tile to tile. A large one is visited once for several.
INLINE int slabs_at_once(ptrdiff_t d) { return d <= 768 ? 1 : MOST_SLABS; }

// There is a slab to spare, since the last tile may make two, and a line for alignment.
FUNCTION ptrdiff_t scratch_size(ptrdiff_t d) {
    const size_t each = sizeof(Measures) + sizeof(Scaling) + sizeof(Panel) * (slabs_at_once(d) + 1u);
    return panel_count(d) * (ptrdiff_t)each + LINE;
}

FUNCTION ptrdiff_t add_rows(Rows rows, Job job, Running* running, char* scratch) {
    const ptrdiff_t count = panel_count(rows.d);
    Measures* measures = (Measures*)(scratch + -(uintptr_t)scratch % LINE);
    Scaling* scalings = (Scaling*)(measures + count);
    Slab slabs[MOST_SLABS + 1];
    for (int s = 0; s <= slabs_at_once(rows.d); ++s)
        slabs[s].panels = (Panel*)(scalings + count) + s * count;

    ptrdiff_t rounded = 0;
    int filled = 0;
    for (ptrdiff_t row = 0; row < rows.n; row += TILE_ROWS) {
        const Rows tile = rows_from(rows, row, TILE_ROWS);
        const uint64_t place = job.first_row + (uint64_t)row;
        measure(tile, measures);
        join(running, measures, tile.n, rows.d);
        if (!running->triangle) continue;

        if (value_size(rows.format) == 1) {
            filled += pack(tile, EXACT, place, measures, scalings, slabs + filled);
        } else if (job.least_squares && is_quiet(measures, running, job.least_squares, rows.d)) {
            filled += pack(tile, ROUNDED, place, measures, scalings, slabs + filled);
            rounded += tile.n;
        } else {
            filled += pack(tile, FLOATS, place, measures, scalings, slabs + filled);
        }
        const Rows next = rows_from(rows, row + tile.n, TILE_ROWS);
        if (filled >= slabs_at_once(rows.d) || !next.n) {
            multiply(slabs, filled, rows.d, job, running->triangle, next);
            filled = 0;
        }
    }
    return rounded;
}

const Kernel KERNEL = {NAME, triangle_size, scratch_size, add_rows, unfold, scan};
