//! A linear layer with what comes before and after it: norm, bias, gated activation, residual. Queued.

use super::norm::check_eps;
use crate::address::{Address, Strided};
use crate::backend::activation::GateActivation;
use crate::backend::cpu::{read_row, write_row};
use crate::backend::cuda::params::*;
use crate::backend::cuda::{DeviceState, kernels};
use crate::backend::{Backend, Gemms, Job, LinearRow, MAX_REQUEST_ROWS, Op, RmsNorm};
use crate::error::{Result, ensure};
use crate::operand::{DeviceRows, DeviceSpan};
use crate::settings;
use crate::tensor::Tensor;

/// The most matrices in a [`Linear`].
pub const MAX_LINEAR_MATRICES: usize = FUSED_GEMV_MATRICES;

/// What [`linear`] applies to each row, in the order of these fields.
#[derive(Clone, Copy)]
pub struct Linear<'a> {
    /// The weights and the `eps` of an RMS norm.
    pub norm: Option<(DeviceSpan<'a>, f32)>,
    /// Matrices on the same input, each with an optional bias. Their outputs lie side by side.
    pub matrices: &'a [(&'a Tensor, Option<DeviceSpan<'a>>)],
    /// Makes one output of two matrices, the gate and the up.
    pub activation: Option<GateActivation>,
    /// Whether the result is added to the output.
    pub accumulates: bool,
}

impl Linear<'_> {
    /// The floats in an input row and in an output row.
    pub fn widths(&self) -> Result<(usize, usize)> {
        let count = self.matrices.len();
        ensure!(
            (1..=MAX_LINEAR_MATRICES).contains(&count),
            "there must be 1 to {MAX_LINEAR_MATRICES} matrices, got {count}"
        );
        let first = self.matrices[0].0;
        let (cols, mut width) = (first.spec().cols(), 0);
        for (index, (tensor, _)) in self.matrices.iter().enumerate() {
            let own = tensor.spec().cols();
            ensure!(own == cols, "matrix {index} has I={own}, but the first has I={cols}");
            ensure!(
                tensor.device() == first.device(),
                "matrix {index} is on another device than the first"
            );
            width += tensor.spec().rows();
        }
        if self.activation.is_some() {
            ensure!(
                count == 2 && width == 2 * first.spec().rows(),
                "a gated activation takes two matrices with the same O"
            );
            return Ok((cols, width / 2));
        }
        ensure!(width <= i32::MAX as usize, "the matrices have {width} outputs, more than 2^31-1");
        Ok((cols, width))
    }
}

/// Applies `layer` to each row of `x`. A row has the same bits alone and in any batch.
pub fn linear(layer: &Linear, y: DeviceRows, x: DeviceRows) -> Result<()> {
    let (cols, width) = layer.widths()?;
    ensure!(
        (x.width, y.rows, y.width) == (cols, x.rows, width),
        "the layer maps {cols} floats to {width}, but x is {} x {} and y is {} x {}",
        x.rows,
        x.width,
        y.rows,
        y.width
    );
    let mut inputs = vec![("x", x.span)];
    if let Some((weight, eps)) = layer.norm {
        check_eps(eps)?;
        weight.check_shape("the norm's weights", 1, cols)?;
        inputs.push(("the norm's weights", weight));
    }
    for (tensor, bias) in layer.matrices {
        if let Some(bias) = bias {
            bias.check_shape("a bias", 1, tensor.spec().rows())?;
            inputs.push(("a bias", *bias));
        }
    }
    let mut backend = layer.matrices[0].0.device().lock_for(&[("y", y.span)])?;
    inputs.iter().try_for_each(|(name, input)| y.span.check_reads(name, input, &mut *backend))?;
    let matrices: Vec<_> = (layer.matrices.iter())
        .map(|(tensor, bias)| (tensor.weights(), bias.map(|bias| bias.address)))
        .collect();
    let first = LinearRow {
        input: x.span.address,
        norm: layer.norm.map(|(weight, eps)| RmsNorm { weight: weight.address, eps }),
        matrices: &matrices,
        activation: layer.activation,
        output: y.span.address,
        accumulates: layer.accumulates,
        precision: settings::precision()?,
    };
    if x.rows == 1 && backend.fused_linear(&first)? {
        return Ok(());
    }
    queue_in_steps(&mut *backend, &first, y.strided(), x.strided(), x.rows)
}

/// For `rows` rows like `layer`'s: the GEMMs of all matrices, and then their epilogues.
fn queue_in_steps(
    backend: &mut dyn Backend,
    layer: &LinearRow,
    y: Strided,
    x: Strided,
    rows: usize,
) -> Result<()> {
    let widths: Vec<_> = layer.matrices.iter().map(|(weights, _)| weights.spec.rows()).collect();
    let dense = rows == 1 || y.stride == widths[0];
    let is_plain = matches!(layer.matrices, [(_, None)]) && !layer.accumulates && dense;
    // Each matrix may skip a row, to start at a multiple of its width.
    let row_bytes = widths.iter().sum::<usize>() * size_of::<f32>();
    let fitting =
        if is_plain { rows } else { (backend.scratch().workspace / row_bytes).max(2) - 1 };
    let step = fitting.min(MAX_REQUEST_ROWS / widths.len() - 1).min(rows);
    let workspace = if is_plain { None } else { Some(backend.workspace((step + 1) * row_bytes)?) };
    for start in (0..rows).step_by(step) {
        let (count, mut output) = (step.min(rows - start), y.row(start));
        let jobs: Vec<_> = (layer.matrices.iter().zip(first_rows(&widths, count)))
            .map(|(&(weights, _), output_row)| Job {
                weights,
                input_row: 0,
                output_row,
                rows: count,
            })
            .collect();
        let gemms = Gemms::new(&jobs, x.row(start), workspace.unwrap_or(output), layer.precision);
        backend.gemms(&Gemms { input_stride: Some(x.stride), norm: layer.norm, ..gemms })?;
        let Some(workspace) = workspace else { continue };
        let product = |index: usize| {
            (workspace.plus_floats(jobs[index].output_row * widths[index]), layer.matrices[index].1)
        };
        let outputs = if layer.activation.is_some() { 1 } else { widths.len() };
        for (index, &width) in widths[..outputs].iter().enumerate() {
            backend.apply(&Epilogue {
                values: product(index),
                ups: layer.activation.map(|activation| (activation, product(1))),
                output: Strided { address: output, stride: y.stride },
                accumulates: layer.accumulates,
                rows: count,
                width,
            })?;
            output = output.plus_floats(width);
        }
    }
    Ok(())
}

/// Where `count` rows of each of these widths start in one array, counted in rows of their own width.
/// The narrowest come first, which keeps the counts small.
fn first_rows(widths: &[usize], count: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..widths.len()).collect();
    order.sort_by_key(|&index| widths[index]);
    let (mut firsts, mut end) = (vec![0; widths.len()], 0usize);
    for index in order {
        firsts[index] = end.div_ceil(widths[index]);
        end = (firsts[index] + count) * widths[index];
    }
    firsts
}

/// Dense rows, and their bias.
type Biased = (Address, Option<Address>);

#[derive(Clone)]
struct Epilogue {
    values: Biased,
    ups: Option<(GateActivation, Biased)>,
    output: Strided,
    accumulates: bool,
    rows: usize,
    width: usize,
}

impl Op for Epilogue {
    fn cpu(&self) {
        let join = |values: &mut [f64], others: Vec<f64>, function: &dyn Fn(f64, f64) -> f64| {
            values
                .iter_mut()
                .zip(others)
                .for_each(|(value, other)| *value = function(*value, other));
        };
        let add = |a, b| a + b;
        for row in 0..self.rows {
            let biased = |(rows, bias): Biased| {
                let mut values = read_row(rows, row, self.width);
                if let Some(bias) = bias {
                    join(&mut values, read_row(bias, 0, self.width), &add);
                }
                values
            };
            let mut values = biased(self.values);
            if let Some((activation, ups)) = self.ups {
                join(&mut values, biased(ups), &|gate, up| activation.gated(gate, up));
            }
            if self.accumulates {
                join(&mut values, read_row(self.output.row(row), 0, self.width), &add);
            }
            write_row(self.output.row(row), 0, &values);
        }
    }

    fn cuda(&self, gpu: &mut DeviceState) -> Result<()> {
        let (activation, (ups, up_bias)) = self.ups.unwrap_or_default();
        let row_blocks = self.width.div_ceil((FLAT_THREADS * LINEAR_THREAD_COLS) as usize);
        let params = LinearEpilogueParams {
            values: self.values.0.as_ptr(),
            ups: ups.as_ptr(),
            bias: self.values.1.unwrap_or_default().as_ptr(),
            up_bias: up_bias.unwrap_or_default().as_ptr(),
            output: self.output.address.as_ptr(),
            output_stride: self.output.stride as u64,
            gate: activation.into(),
            accumulates: self.accumulates.into(),
            width: self.width as u32,
            row_blocks: row_blocks as u32,
        };
        gpu.launch(kernels::LINEAR_EPILOGUE.on(self.rows * row_blocks), &params)
    }
}
