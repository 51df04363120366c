#include "pointwise.h"

float *patterned(size_t count, Pattern pattern) {
    float *values = allocate(count, sizeof(float));
    for (size_t i = 0; i < count; i++) {
        size_t code = (i * pattern.step + pattern.shift) % pattern.modulus;
        values[i] = code / pattern.divisor + pattern.offset;
    }
    return values;
}

void check_each(const float *got, const double *want, size_t rows, size_t width, double absolute,
                double relative) {
    size_t wrong = 0;
    size_t first = 0;
    size_t last = 0;
    for (size_t i = 0; i < rows * width; i++) {
        bool close = fabs(got[i] - want[i]) <= absolute + relative * fabs(want[i]);
        if (isnan(want[i]) ? !isnan(got[i]) : !close) {
            first = wrong++ == 0 ? i : first;
            last = i;
        }
    }
    CHECK_THAT(wrong == 0,
               "%zu of %zu values are off, up to [%zu][%zu]; [%zu][%zu] is %.9g, not %.9g", wrong,
               rows * width, last / width, last % width, first / width, first % width, got[first],
               want[first]);
}

void reference_softmax(double *row, size_t count) {
    double largest = -INFINITY;
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        largest = row[i] > largest ? row[i] : largest;
    }
    for (size_t i = 0; i < count; i++) {
        row[i] = exp(row[i] - largest);
        total += row[i];
    }
    for (size_t i = 0; i < count; i++) {
        row[i] /= total;
    }
}

void in_both_alignments(void (*check)(void)) {
    for (int misaligned = 0; misaligned < 2; misaligned++) {
        describe_case("%s arrays", misaligned ? "misaligned" : "aligned");
        misalign_arrays(misaligned);
        check();
    }
    misalign_arrays(false);
}

bool full_size_run(void) {
    return !quick_run() && !on_cpu_backend();
}
