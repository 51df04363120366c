//! The sizes of a case, and the bytes and operations that its floor is worked out from.

use coli_cuda::{CacheType, Spec};

use super::cases::{Case, Operation, Place, TABLE_EXPERTS, TOP_K};
use crate::array_ops::{ArrayOp, Kind};

/// What one call must do, however it is implemented.
#[derive(Clone, Copy)]
pub struct Work {
    /// Bytes that are read from or written to device memory.
    pub memory_bytes: usize,
    /// Bytes that cross the bus in its busier direction.
    pub bus_bytes: usize,
    /// Nominal operations, two to a multiply-add.
    pub operations: usize,
    /// The int8 operations that one nominal operation costs.
    pub int8_cost: usize,
}

impl Case {
    /// The floats in the input, in the output, and in attention's cache or other operands.
    pub fn floats(&self) -> [usize; 3] {
        let (input, output, cache) = match &self.operation {
            Operation::Matmul(spec, _) => (spec.cols(), spec.rows(), 0),
            Operation::Experts([gate, _], _)
            | Operation::Moe { specs: [gate, _], .. }
            | Operation::Overhead(_, [gate, _]) => (gate.cols(), gate.cols(), 0),
            &Operation::Routed { width, .. } => (width, width, TABLE_EXPERTS * width),
            Operation::Attention { shape, tokens, .. } => (
                shape.heads * (shape.nope_dim + shape.rope),
                shape.heads * shape.value,
                tokens * (shape.latent + shape.rope),
            ),
            Operation::Attend(op) => {
                let (input, output) = op.head_widths();
                (op.heads * input, op.heads * output, op.cache_words())
            }
            Operation::Array(op) => {
                let (input, output) = op.widths();
                return [op.rows * input, op.rows * output, op.operand_floats()];
            }
            Operation::Upload(_) => (0, 0, 0),
        };
        [self.rows * input, self.rows * output, cache]
    }

    /// The bytes of the weights that one call uses.
    pub fn weight_bytes(&self) -> usize {
        let expert = |[gate, down]: &[Spec; 2]| 2 * gate.bytes() + down.bytes();
        match &self.operation {
            Operation::Matmul(spec, _) | Operation::Upload(spec) => spec.bytes(),
            Operation::Experts(specs, counts) => counts.len() * expert(specs),
            Operation::Moe { specs, experts, .. } => experts * expert(specs),
            Operation::Routed { specs, .. } => {
                // As many experts as even routing is expected to reach.
                let missed = (1.0 - TOP_K as f64 / TABLE_EXPERTS as f64).powi(self.rows as i32);
                let picked = (TABLE_EXPERTS as f64 * (1.0 - missed)).round() as usize;
                picked * specs.as_ref().map_or(0, expert)
            }
            Operation::Attention { kv_b, .. } => kv_b.bytes(),
            Operation::Attend(op) => op.kv_b(op.heads).map_or(0, |kv_b| kv_b.bytes()),
            Operation::Array(_) | Operation::Overhead(..) => 0,
        }
    }

    pub fn work(&self) -> Work {
        /// Three int8 limbs for each activation.
        const GEMM_COST: usize = 3;
        /// Three f16 products, each at half the int8 rate.
        const ATTENTION_COST: usize = 6;
        let gemm = |spec: &Spec| 2 * self.rows * spec.cols() * spec.rows();
        let visible = |tokens: usize| self.rows * tokens - self.rows * (self.rows - 1) / 2;
        let (operations, int8_cost) = match &self.operation {
            Operation::Matmul(spec, _) => (gemm(spec), GEMM_COST),
            Operation::Experts([gate, _], _) => (3 * gemm(gate), GEMM_COST),
            Operation::Moe { specs: [gate, _], .. }
            | Operation::Routed { specs: Some([gate, _]), .. } => {
                (TOP_K * 3 * gemm(gate), GEMM_COST)
            }
            Operation::Routed { width, specs: None } => (2 * self.rows * TABLE_EXPERTS * width, 0),
            Operation::Attention { kv_b, shape, tokens } => {
                let mixing = 2 * shape.heads * visible(*tokens) * (2 * shape.latent + shape.rope);
                (mixing + gemm(kv_b), ATTENTION_COST)
            }
            Operation::Attend(op) => {
                let [key, value] = op.widths;
                let pairs = self.rows * op.tokens - self.rows * (op.queries - 1) / 2;
                let scored = if op.absorbed.is_some() { key + value } else { key };
                let projections = op.kv_b(op.heads).as_ref().map_or(0, gemm);
                // An f16 cache needs no low half, which saves one of the three products.
                let cost = ATTENTION_COST - if op.element == CacheType::F16 { 2 } else { 0 };
                (2 * op.heads * pairs * (scored + value) + projections, cost)
            }
            &Operation::Array(ArrayOp { kind: Kind::Gqa { tokens, .. }, heads, width, .. }) => {
                (4 * heads * width * visible(tokens), ATTENTION_COST)
            }
            // The MLP does not use tensor cores, so it has no int8 floor.
            Operation::Array(op) => {
                (op.layers().map(|layer| 2 * op.rows * layer.weights.len()).sum(), 0)
            }
            Operation::Upload(_) | Operation::Overhead(..) => (0, 0),
        };
        let [input, output, cache] = self.floats().map(|floats| floats * size_of::<f32>());
        let weights = self.weight_bytes();
        let (memory_bytes, bus_bytes) = match (&self.operation, self.place) {
            (Operation::Upload(_), _) => (weights, weights),
            (Operation::Overhead(..), _) => (0, 0),
            (_, Place::Host) => (weights + cache, output.max(input + cache)),
            (_, Place::ResidentCache) => (weights + cache, output.max(input)),
            (_, Place::Resident) => (weights + cache + input + output, 0),
        };
        Work { memory_bytes, bus_bytes, operations, int8_cost }
    }
}
