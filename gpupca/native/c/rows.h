// Rows, as every kernel is given them.
#ifndef GPUPCA_ROWS_H
#define GPUPCA_ROWS_H

#include <stddef.h>
#include <stdint.h>

typedef enum { FLOAT32, FLOAT16, BFLOAT16, UINT8, INT8, FLOAT64 } Format;

static inline ptrdiff_t value_size(Format format) {
    return format == FLOAT64 ? 8 : format == FLOAT32 ? 4 : format == UINT8 || format == INT8 ? 1 : 2;
}

// Columns are adjacent. Rows may be any number of bytes apart, and need no alignment.
typedef struct {
    const char* data;
    ptrdiff_t stride, n, d;
    Format format;
} Rows;

#endif
