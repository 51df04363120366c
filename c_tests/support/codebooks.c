#include "support.h"

enum { MAX_PIECE = 32768, SIGN_SEED = 417 };

Codebooks codebooks;

static float e4m3(int byte) {
    int exponent = byte >> 3 & 15;
    int mantissa = byte & 7;
    float magnitude = exponent ? ldexpf(8 + mantissa, exponent - 10) : ldexpf(mantissa, -9);
    if (exponent == 15 && mantissa == 7) {
        return NAN;
    }
    return byte >> 7 ? -magnitude : magnitude;
}

void reset_codebooks(void) {
    fill_random_bytes(codebooks.grid, sizeof codebooks.grid);
    for (int row = 0; row < CODEBOOK_ROWS; row++) {
        for (int column = 0; column < GRID_COLUMNS; column++) {
            codebooks.grid[row][column] &= INT8_MAX;
        }
        codebooks.fp8[row] = e4m3(row);
    }
    codebooks.grid[0][0] = 0;
    codebooks.grid[0][1] = INT8_MAX;
}

void scramble_codebooks(void) {
    fill_random_bytes(codebooks.grid, sizeof codebooks.grid);
    codebooks.grid[0][0] = UINT8_MAX;
    fill_random(codebooks.fp8, CODEBOOK_ROWS);
    multiply(codebooks.fp8, CODEBOOK_ROWS, 173);
}

bool send_codebooks(void) {
    return coli_cuda_e8_set_grid(codebooks.grid) && coli_cuda_fp8_set_lut(codebooks.fp8);
}

/* The top byte of xorshift64*. */
static unsigned next_sign_byte(uint64_t *state) {
    *state ^= *state >> 12;
    *state ^= *state << 25;
    *state ^= *state >> 27;
    return *state * 2685821657736338717u >> 56;
}

/* Unnormalised and in natural order, by halves. */
static void hadamard(double *values, int count) {
    int half = count / 2;
    if (half > 0) {
        hadamard(values, half);
        hadamard(values + half, half);
    }
    for (int i = 0; i < half; i++) {
        double sum = values[i] + values[half + i];
        values[half + i] = values[i] - values[half + i];
        values[i] = sum;
    }
}

void rotate(double *row, int count) {
    while (count > 0) {
        int lowest_bit = count & -count;
        int piece = lowest_bit < MAX_PIECE ? lowest_bit : MAX_PIECE;
        uint64_t state = SIGN_SEED + piece;
        unsigned signs = 0;
        for (int i = 0; i < piece; i++) {
            signs = i % 8 == 0 ? next_sign_byte(&state) : signs >> 1;
            row[i] /= signs & 1 ? -sqrt(piece) : sqrt(piece);
        }
        hadamard(row, piece);
        row += piece;
        count -= piece;
    }
}
