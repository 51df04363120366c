//! What the GPU's quantize kernel makes of an activation row, in plain Rust.
//!
//! The reference backend multiplies these values, so tests without a GPU see the GPU's rounding.
//! `kernels/gemm/outlier_search.cuh` gives the reasons for the rule.

use half::f16;

use crate::settings::Precision;

/// A row may have this many outliers, and one more for every `OUTLIER_SHARE` columns.
const OUTLIER_COUNT: usize = 32;
const OUTLIER_SHARE: usize = 8;
/// The log2 of how far the amax may lie above the values that are not outliers.
const OUTLIER_RANGE_BITS: u32 = 6;
/// If at most this many runs of four columns hold values near the amax, they all leave at once.
const FEW_VEC4S: usize = 8;
/// The weight of the top limb, in which the two halves of an FP8 GEMM are counted too.
const TOP_LIMB: f32 = 65536.0;

/// What an activation is split into.
#[derive(Clone, Copy)]
pub(super) enum Operand {
    Limbs(Precision),
    /// A high and a low f16, for weights that are floats.
    Halves,
}

/// How many values must lie near the amax.
fn required_values(cols: usize, nonzero: usize) -> usize {
    nonzero.min(OUTLIER_COUNT + (cols / OUTLIER_SHARE).min(nonzero / 2) + 1)
}

/// The largest of these magnitudes that is no outlier. They are compared by their bits.
fn amax_without_outliers(magnitudes: &[u32]) -> u32 {
    const OCTAVE: u32 = 1 << (f32::MANTISSA_DIGITS - 1);
    const RANGE: u32 = OUTLIER_RANGE_BITS * OCTAVE;
    let cols = magnitudes.len();
    let nonzero = || magnitudes.iter().copied().filter(|&magnitude| magnitude > 0);
    let largest_below = |limit| nonzero().filter(|&magnitude| magnitude < limit).max();
    let Some(mut amax) = nonzero().max() else { return 0 };
    loop {
        let near = amax.saturating_sub(RANGE).max(1);
        let near_vec4s =
            magnitudes.chunks(4).filter(|four| four.iter().any(|&value| value >= near)).count();
        if near_vec4s >= required_values(cols, cols) {
            return amax;
        }
        if near_vec4s > FEW_VEC4S {
            let mut ranked: Vec<_> = nonzero().collect();
            let rank = ranked.len() - required_values(cols, ranked.len());
            let highest = *ranked.select_nth_unstable(rank).1 / OCTAVE * OCTAVE + RANGE;
            return largest_below(amax.min(highest) + 1).unwrap_or(amax);
        }
        let Some(next) = largest_below(near) else { return amax };
        amax = next;
    }
}

/// The values that a GEMM meets in place of `row`. A row with NaN or infinity becomes NaN.
pub(super) fn round_row(row: &[f32], operand: Operand) -> Vec<f64> {
    if row.iter().any(|value| !value.is_finite()) {
        return vec![f64::NAN; row.len()];
    }
    let precision = match operand {
        Operand::Limbs(precision) => precision,
        Operand::Halves => Precision::ThreeLimbs,
    };
    let magnitudes: Vec<_> = row.iter().map(|value| value.abs().to_bits()).collect();
    let amax = f32::from_bits(match precision.keeps_outliers() {
        true => amax_without_outliers(&magnitudes),
        false => magnitudes.into_iter().fold(0, u32::max),
    });
    if amax == 0.0 {
        return vec![0.0; row.len()];
    }
    // The reciprocal of a tiny amax would overflow, so such a row is scaled up first.
    let boost = if amax < 2f32.powi(-64) { 2f32.powi(64) } else { 1.0 };
    let top_code = precision.amax_code() as f32;
    let factor = top_code / (amax * boost);
    let code = |value: f32| match operand {
        Operand::Limbs(_) => f64::from((value * boost * factor).round_ties_even()),
        Operand::Halves => {
            let scaled = value * boost * factor / TOP_LIMB;
            let high = f16::from_f32(scaled);
            let low = f16::from_f32(scaled - high.to_f32());
            (high.to_f64() + low.to_f64()) * f64::from(TOP_LIMB)
        }
    };
    let step = f64::from(amax) / f64::from(top_code);
    row.iter()
        .map(|&value| if value.abs() > amax { value.into() } else { code(value) * step })
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const DEFAULT: Operand = Operand::Limbs(Precision::ThreeLimbs);

    /// The relative L2 error of the values that `large` leaves, which is all that zero weights on
    /// the others would let through.
    fn error_beside(row: &[f32], large: &[usize], operand: Operand) -> f64 {
        let rounded = round_row(row, operand);
        let others = || (0..row.len()).filter(|col| !large.contains(col));
        let error: f64 = others().map(|col| (rounded[col] - f64::from(row[col])).powi(2)).sum();
        (error / others().map(|col| f64::from(row[col]).powi(2)).sum::<f64>()).sqrt()
    }

    #[test]
    fn ordinary_and_sparse_rows_have_no_outliers() {
        for nonzero in [1, 100, 400, 4096] {
            let mut magnitudes: Vec<_> =
                (1..=nonzero).rev().map(|i| (i as f32).to_bits()).collect();
            magnitudes.resize(4096, 0);
            assert_eq!(amax_without_outliers(&magnitudes), magnitudes[0]);
        }
    }

    #[test]
    fn a_long_tail_loses_only_what_lies_far_above_the_required_values() {
        let magnitudes: Vec<_> = (0..1024).map(|i| (i as f32 / 16.0).exp2().to_bits()).collect();
        // The 161st largest is just under 2^54.
        assert_eq!(amax_without_outliers(&magnitudes), 2f32.powi(53 + 6).to_bits());
    }

    #[test]
    fn the_int4_mode_keeps_its_step() {
        let mut row = [1.0; 64];
        row[5] = 7000.0;
        let rounded = round_row(&row, Operand::Limbs(Precision::Int4));
        assert_eq!((rounded[4], rounded[5]), (0.0, 7000.0));
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn large_values_of_any_size_leave_the_others_their_bits(
            mut row in prop::collection::vec(-1f32..1.0, 48..3000),
            large in prop::collection::vec((any::<prop::sample::Index>(), 0f32..1.0), 0..400),
            top_power in 0f32..126.0,
        ) {
            let count = large.len().min(OUTLIER_COUNT.max(row.len() / OUTLIER_SHARE));
            let cols: Vec<_> = large[..count].iter().map(|(at, _)| at.index(row.len())).collect();
            for (&col, (_, share)) in cols.iter().zip(&large) {
                row[col] = (top_power * share.sqrt()).exp2().copysign(row[col]);
            }
            for operand in [DEFAULT, Operand::Halves] {
                prop_assert!(error_beside(&row, &cols, operand) < 5e-6);
                prop_assert!(error_beside(&row, &[], operand) < 5e-6);
            }
        }
    }
}
