//! The operations on device arrays that `bench` times: their sizes, and their results in f64.

use super::exact::{accumulate, dot, row};

pub const FACTOR: f32 = -0.999;
pub const EPS: f32 = 1e-6;
/// Every head of a gated norm or a rotation is this wide.
pub const HEAD: usize = 128;
pub const THETA: f32 = 500_000.0;
/// The network is this many square layers with tanh and a bias.
pub const MLP_LAYERS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Scale,
    Sigmoid,
    L2Norm,
    GatedNorm,
    Rope,
    Softmax,
    TopK {
        picks: usize,
    },
    Confidence,
    /// Over a cache of `[tokens, kv_heads, HEAD]`.
    Attention {
        kv_heads: usize,
        tokens: usize,
    },
    Mlp,
}

/// One call on `rows` rows of `width` floats.
#[derive(Clone, Copy)]
pub struct Step {
    pub kind: Kind,
    pub rows: usize,
    pub width: usize,
}

fn sigmoid(value: f64) -> f64 {
    1.0 / (1.0 + (-value).exp())
}

/// The inputs are of order one, so f64 needs no shift by their maximum.
fn softmax(logits: impl Iterator<Item = f64>) -> Vec<f64> {
    let weights: Vec<_> = logits.map(f64::exp).collect();
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

impl Step {
    pub fn in_place(&self) -> bool {
        matches!(self.kind, Kind::Scale | Kind::Sigmoid | Kind::Rope)
    }

    /// The factor that keeps a sum over a head, or over a layer's inputs, of order one.
    pub fn gain(&self) -> f32 {
        (if self.kind == Kind::Mlp { self.width } else { HEAD } as f32).sqrt().recip()
    }

    /// The floats in the input, in the output, and in the other operands, which are one array: the
    /// gates and then the weight, the keys and then the values, or each layer's weights and bias.
    pub fn floats(&self) -> [usize; 3] {
        let input = self.rows * self.width;
        match self.kind {
            Kind::GatedNorm => [input, input, input + HEAD],
            Kind::TopK { picks } => [input, 2 * self.rows * picks, 0],
            Kind::Confidence => [input, 2, 0],
            Kind::Attention { kv_heads, tokens } => [input, input, 2 * tokens * kv_heads * HEAD],
            Kind::Mlp => [input, input, MLP_LAYERS * self.width * (self.width + 1)],
            _ => [input, input, 0],
        }
    }

    /// Two to a multiply-add. Only products count.
    pub fn operations(&self) -> usize {
        let Self { rows, width, .. } = *self;
        match self.kind {
            Kind::Attention { tokens, .. } => 4 * width * (rows * tokens - rows * (rows - 1) / 2),
            Kind::Mlp => 2 * MLP_LAYERS * rows * width * width,
            _ => 0,
        }
    }

    /// The rows and the width of the floats at the start of the output, as `exact` numbers them.
    pub fn result_shape(&self) -> (usize, usize) {
        match self.kind {
            Kind::L2Norm | Kind::GatedNorm | Kind::Rope | Kind::Attention { .. } => {
                (self.rows * self.width / HEAD, HEAD)
            }
            Kind::TopK { picks } => (self.rows, picks),
            Kind::Confidence => (1, 2),
            _ => (self.rows, self.width),
        }
    }

    /// Row `index` of the result.
    pub fn exact(&self, x: &[f32], others: &[f32], index: usize) -> Vec<f64> {
        let whole_row = || row(x, index, self.width).into_iter();
        match self.kind {
            Kind::Scale => whole_row().map(|value| value * f64::from(FACTOR)).collect(),
            Kind::Sigmoid => whole_row().map(sigmoid).collect(),
            Kind::L2Norm | Kind::GatedNorm => self.norm(row(x, index, HEAD), others, index),
            Kind::Rope => self.turn(&row(x, index, HEAD), index),
            Kind::Softmax => softmax(whole_row()),
            Kind::TopK { .. } => {
                let mut values: Vec<_> = whole_row().collect();
                values.sort_by(|a, b| b.total_cmp(a));
                values
            }
            Kind::Confidence => self.confidence(x),
            Kind::Attention { kv_heads, tokens } => {
                self.attend(&row(x, index, HEAD), others, index, (kv_heads, tokens))
            }
            Kind::Mlp => {
                let layers = others.chunks(others.len() / MLP_LAYERS);
                layers.fold(whole_row().collect(), |point, layer| self.layer(layer, &point))
            }
        }
    }

    fn norm(&self, head: Vec<f64>, others: &[f32], index: usize) -> Vec<f64> {
        let divisor = if self.kind == Kind::L2Norm { 1 } else { HEAD };
        let root = (dot(&head, &head) / divisor as f64 + f64::from(EPS)).sqrt();
        let normalised = head.iter().map(|value| value / root);
        if self.kind == Kind::L2Norm {
            return normalised.collect();
        }
        let weights = row(others, others.len() / HEAD - 1, HEAD);
        let factors = row(others, index, HEAD).into_iter().zip(weights);
        normalised
            .zip(factors)
            .map(|(value, (g, weight))| value * weight * g * sigmoid(g))
            .collect()
    }

    fn turn(&self, head: &[f64], index: usize) -> Vec<f64> {
        let position = (index * HEAD / self.width) as f32;
        let turned = |col: usize| {
            let pair = col % (HEAD / 2);
            let angle = f64::from(position * THETA.powf(-2.0 * pair as f32 / HEAD as f32));
            let partner = if col == pair { -head[pair + HEAD / 2] } else { head[pair] };
            head[col] * angle.cos() + partner * angle.sin()
        };
        (0..HEAD).map(turned).collect()
    }

    fn confidence(&self, x: &[f32]) -> Vec<f64> {
        let of_row = |index| {
            let largest =
                softmax(row(x, index, self.width).into_iter()).into_iter().fold(0.0, f64::max);
            largest - (self.width as f64).recip()
        };
        let mut values: Vec<_> = (0..self.rows).map(of_row).collect();
        values.sort_by(f64::total_cmp);
        let mean = values.iter().sum::<f64>() / self.rows as f64;
        let variance = dot(&values, &values) / self.rows as f64 - mean * mean;
        vec![values[(self.rows - 1) / 2], variance.sqrt()]
    }

    fn attend(
        &self,
        q: &[f64],
        cache: &[f32],
        index: usize,
        (kv_heads, tokens): (usize, usize),
    ) -> Vec<f64> {
        let heads = self.width / HEAD;
        let (kv_head, visible) =
            (index % heads / (heads / kv_heads), tokens - self.rows + index / heads + 1);
        let (keys, values) = cache.split_at(cache.len() / 2);
        let [keys, values] = [keys, values]
            .map(|all| all.chunks(HEAD).skip(kv_head).step_by(kv_heads).take(visible));
        let shares = softmax(keys.map(|key| f64::from(self.gain()) * dot(key, q)));
        let mut mixed = vec![0.0; HEAD];
        values.zip(shares).for_each(|(value, share)| accumulate(&mut mixed, share, value));
        mixed
    }

    fn layer(&self, layer: &[f32], point: &[f64]) -> Vec<f64> {
        let (weights, bias) = layer.split_at(self.width * self.width);
        let sums = weights.chunks(self.width).map(|row| f64::from(self.gain()) * dot(row, point));
        sums.zip(bias).map(|(sum, &bias)| (sum + f64::from(bias)).tanh()).collect()
    }
}
