//! The product of activation rows with one resident matrix.

use super::rows::{Chunking, Rows};
use crate::backend::{Job, Products};
use crate::error::Result;
use crate::operand::{Input, Output};
use crate::settings;
use crate::tensor::Tensor;

/// `y[s][o] = Σᵢ x[s][i] · W[o][i]` for each of `rows` rows.
pub fn matmul(tensor: &Tensor, x: Input, y: Output, rows: usize) -> Result<()> {
    let weights = tensor.weights();
    let rows = Rows::new(x, y, rows, (weights.spec.cols(), weights.spec.rows()))?;
    let precision = settings::precision()?;
    rows.run(&mut *tensor.device().lock()?, Chunking::default(), None, |backend, chunk| {
        backend.products(&Products {
            jobs: &[Job { weights, input_row: 0, output_row: 0, rows: chunk.rows.len() }],
            input: chunk.input,
            gate: None,
            gather: None,
            output: chunk.output,
            precision,
        })
    })
}
