//! Softmax, top-k and confidence as plain loops.

use super::{read_row, view, write, write_row};
use crate::backend::arrays::{Logits, TopK};

pub(super) fn softmax_of(mut logits: Vec<f64>) -> Vec<f64> {
    let largest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    logits.iter_mut().for_each(|logit| *logit = (*logit - largest).exp());
    let total: f64 = logits.iter().sum();
    logits.iter_mut().for_each(|weight| *weight /= total);
    logits
}

pub(super) fn softmax(op: &Logits) {
    for row in 0..op.rows {
        write_row(op.target, row, &softmax_of(read_row(op.source, row, op.width)));
    }
}

pub(super) fn top_k(op: &TopK) {
    let Logits { target, source, rows, width } = op.logits;
    for row in 0..rows {
        let values = read_row(source, row, width);
        let rank = |col: usize| Some(values[col]).filter(|value| !value.is_nan());
        let mut order: Vec<_> = (0..width).collect();
        order.sort_by(|&a, &b| rank(b).partial_cmp(&rank(a)).expect("no rank is NaN"));
        for (place, &col) in (row * op.picks..).zip(&order[..op.picks]) {
            let value = view(source.plus_floats(row * width + col), size_of::<f32>());
            write(target.plus_floats(place), value);
            write(op.indices.plus_floats(place), &(col as i32).to_ne_bytes());
        }
    }
}

pub(super) fn confidence(op: &Logits) {
    let of_row = |row| {
        let shares = softmax_of(read_row(op.source, row, op.width));
        shares.into_iter().fold(f64::NAN, f64::max) - (op.width as f64).recip()
    };
    let mut values: Vec<_> = (0..op.rows).map(of_row).collect();
    values.sort_by(f64::total_cmp);
    let Some(&median) = values.get(op.rows.saturating_sub(1) / 2) else {
        return write_row(op.target, 0, &[0.0; 2]);
    };
    let mean_of = |term: &dyn Fn(f64) -> f64| {
        values.iter().map(|value| term(value - median)).sum::<f64>() / op.rows as f64
    };
    let mean = mean_of(&|distance| distance);
    let deviation = mean_of(&|distance| (distance - mean).powi(2)).sqrt();
    write_row(op.target, 0, &[if deviation.is_nan() { deviation } else { median }, deviation]);
}
