/* The tables behind the E8 and FP8 formats, and the rotation that E8 weights expect. */
#ifndef CODEBOOKS_H
#define CODEBOOKS_H

#include <stdbool.h>

enum { CODEBOOK_ROWS = 256, GRID_COLUMNS = 4 };

typedef struct {
    unsigned char grid[CODEBOOK_ROWS][GRID_COLUMNS];
    float fp8[CODEBOOK_ROWS];
} Codebooks;

/* What the reference decodes with, and what send_codebooks gives the library. */
extern Codebooks codebooks;

/* A random grid of bytes up to 127, and E4M3. Both suit the tensor-core kernels. */
void reset_codebooks(void);

/* A grid of bytes up to 255, and random floats of about E4M3's size. Both need the f32 kernels. */
void scramble_codebooks(void);

bool send_codebooks(void);

void rotate(double *row, int count);

#endif
