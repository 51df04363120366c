//! Seeded random operands, and the measure of error.

use coli_cuda::{AttentionShape, Format, Spec};
use fastrand::Rng;

/// `[Q, R, V, K]` of GLM-5.2.
pub const GLM_ATTENTION: [usize; 4] = [192, 64, 256, 512];
/// The different matrices that one [`Stock`] holds.
const VARIANTS: usize = 256;
/// Bytes from the start of one variant's weights to the next one's.
const VARIANT_STRIDE: usize = 64;

/// Bell-shaped values of unit variance, without end.
pub fn noise(seed: u64) -> impl FnMut() -> f32 {
    const FIELD: u64 = (1 << 21) - 1;
    let mut rng = Rng::with_seed(seed);
    move || {
        let bits = rng.u64(..);
        let sum = (bits & FIELD) + (bits >> 21 & FIELD) + (bits >> 42 & FIELD);
        sum as i32 as f32 * (2.0 / FIELD as f32) - 3.0
    }
}

pub fn floats(seed: u64, count: usize) -> Vec<f32> {
    std::iter::repeat_with(noise(seed)).take(count).collect()
}

/// The spec of a shape that is written into this program, and so known to be valid.
pub fn spec(format: Format, cols: usize, rows: usize) -> Spec {
    Spec::new(format, cols, rows).expect("built-in shapes are valid")
}

/// The attention shape `H` and `[Q, R, V, K]`, with the usual scale.
pub fn attention_shape(heads: usize, [plain, rope, value, latent]: [usize; 4]) -> AttentionShape {
    let scale = ((plain + rope) as f32).sqrt().recip();
    AttentionShape { heads, plain, rope, value, latent, scale }
}

pub fn kv_b_spec(format: Format, shape: &AttentionShape) -> Spec {
    spec(format, shape.latent, shape.heads * (shape.plain + shape.value))
}

/// A matrix as a caller packs it.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub spec: Spec,
    pub weights: &'a [u8],
    pub scales: &'a [f32],
}

/// Many unrelated matrices for the price of one: each is a shifted window on the same random data.
///
/// They turn inputs of unit variance into outputs of about unit variance.
pub struct Stock {
    spec: Spec,
    weights: Vec<u64>,
    scales: Vec<f32>,
}

impl Stock {
    pub fn new(spec: Spec) -> Self {
        let (format, cols) = (spec.format(), spec.cols());
        let seed = (cols as u64) << 32 | spec.rows() as u64;
        let mut rng = Rng::with_seed(seed);
        let words = 0..(spec.weight_bytes() + VARIANTS * VARIANT_STRIDE).div_ceil(size_of::<u64>());
        let gain = (cols as f32).sqrt().recip();
        let weights = if format == Format::F32 {
            let mut next = noise(seed);
            words.map(|_| bytemuck::cast([gain * next(), gain * next()])).collect()
        } else {
            words.map(|_| rng.u64(..)).collect()
        };
        let code_deviation = (format.bits() as f32).exp2() / 12f32.sqrt();
        let scales = (0..spec.rows() * spec.scales_per_row() + VARIANTS)
            .map(|_| (0.5 + rng.f32()) * gain / code_deviation)
            .collect();
        Self { spec, weights, scales }
    }

    pub fn spec(&self) -> Spec {
        self.spec
    }

    pub fn matrix(&self, variant: usize) -> Matrix<'_> {
        let (spec, variant) = (self.spec, variant % VARIANTS);
        let bytes: &[u8] = bytemuck::cast_slice(&self.weights);
        Matrix {
            spec,
            weights: &bytes[variant * VARIANT_STRIDE..][..spec.weight_bytes()],
            scales: &self.scales[variant..][..spec.rows() * spec.scales_per_row()],
        }
    }
}

/// For each token, `top_k` different experts out of `experts`, with a weight for each.
pub struct Picks {
    pub ids: Vec<i32>,
    pub weights: Vec<f32>,
    pub top_k: usize,
}

impl Picks {
    pub fn random(tokens: usize, experts: usize, top_k: usize) -> Self {
        let mut rng = Rng::with_seed(experts as u64);
        let mut order: Vec<i32> = (0..experts as i32).collect();
        let mut ids = Vec::new();
        for _ in 0..tokens {
            rng.shuffle(&mut order);
            ids.extend(&order[..top_k]);
        }
        let weights = ids.iter().map(|_| 0.1 + 0.4 * rng.f32()).collect();
        Self { ids, weights, top_k }
    }
}

/// The relative L2 error of (value, reference) pairs. Infinite if any of them is not finite.
pub fn relative_error(pairs: impl IntoIterator<Item = (f32, f64)>) -> f64 {
    let (mut distance, mut length) = (0.0, 0.0);
    for (value, reference) in pairs {
        distance += (f64::from(value) - reference).powi(2);
        length += reference * reference;
    }
    let error = if distance == 0.0 { 0.0 } else { (distance / length).sqrt() };
    if error.is_nan() { f64::INFINITY } else { error }
}
