// Rows are taken a tile at a time. A tile is measured (measure.h), centred and packed into slabs
// (pack.h), and the slabs' products are added to a float64 triangle (multiply.h). docs/cpu.md has why.

// Runs `call` with `format` as a constant, so that each format gets a loop of its own.
#define CASE(constant, call) case constant: { const Format format = constant; call; } break
#define FOR_FLOAT_FORMATS(call) CASE(FLOAT32, call); CASE(FLOAT16, call); CASE(BFLOAT16, call)
#define FOR_BYTE_FORMATS(call) CASE(UINT8, call); CASE(INT8, call); case FLOAT64: break

// Columns are taken in panels of LANES. The last panel ends at column d, and so may repeat some
// columns of the one before it. That spares every loop a ragged edge.
INLINE ptrdiff_t panel_count(ptrdiff_t d) { return (d + LANES - 1) / LANES; }
INLINE ptrdiff_t first_column(ptrdiff_t panel, ptrdiff_t d) { return at_most(panel * LANES, d - LANES); }

INLINE const char* value_at(Rows rows, Format format, ptrdiff_t row, ptrdiff_t panel) {
    return rows.data + row * rows.stride + first_column(panel, rows.d) * value_size(format);
}

// Each of these builds on those above it.
#include "measure.h"
#include "pack.h"
#include "multiply.h"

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
        } else if (job.scatter_floor && is_quiet(measures, running, job.scatter_floor, rows.d)) {
            filled += pack(tile, ROUNDED, place, measures, scalings, slabs + filled);
            rounded += tile.n;
        } else {
            filled += pack(tile, FLOATS, place, measures, scalings, slabs + filled);
        }
        const Rows next = rows_from(rows, row + tile.n, TILE_ROWS);
        if (filled >= slabs_at_once(rows.d) || !next.n) {
            multiply(slabs, filled, rows.d, job, running, next);
            running->start = NULL;
            filled = 0;
        }
    }
    return rounded;
}
