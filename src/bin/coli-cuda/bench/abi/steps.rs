//! The calls behind each [`Step`].

use std::ffi::c_int;
use std::ptr::null;

use anyhow::{Result, anyhow};

use super::functions::MlpLayer;
use super::{Library, Source, Target};
use crate::bench::steps::{EPS, FACTOR, HEAD, Kind, MLP_LAYERS, Step, THETA};
use crate::hardware::DEVICE;

const TANH: c_int = 1;

impl Library {
    /// Queues a step. One that works in place takes `y` as it finds it.
    pub fn step(&self, step: &Step, x: &Source, others: &Source, y: &mut Target) -> Result<()> {
        let floats @ [n, output, other] = step.floats();
        assert_eq!([x.host.len(), y.host.len(), others.host.len()], floats);
        assert!(x.is_resident() && (other == 0 || others.is_resident()));
        let (x, others, y) = (x.pointer(), others.pointer(), y.pointer_to(1, output, true));
        let [s, width, h, d] = [step.rows, step.width, step.width / HEAD, HEAD].map(|n| n as c_int);
        macro_rules! pipe {
            ($name:ident($($arg:expr),*)) => { attempt!(self, $name(DEVICE, y, $($arg),*)) };
        }
        match step.kind {
            Kind::Scale => pipe!(coli_cuda_pipe_scale(n, FACTOR)),
            Kind::Sigmoid => pipe!(coli_cuda_pipe_sigmoid(n)),
            Kind::L2Norm => pipe!(coli_cuda_pipe_l2norm_heads(x, s, h, d, EPS)),
            Kind::GatedNorm => {
                let weight = others.wrapping_add(n);
                pipe!(coli_cuda_pipe_rmsnorm_gated(x, others, weight, s, h, d, EPS, 0))
            }
            Kind::Rope => pipe!(coli_cuda_pipe_rope_heads(null(), s, h, d, d, 0, 0, THETA, 0)),
            Kind::Softmax => pipe!(coli_cuda_pipe_softmax_rows(x, s, width)),
            Kind::TopK { picks } => {
                let indices = y.wrapping_add(output / 2).cast();
                pipe!(coli_cuda_pipe_topk_rows(indices, x, s, width, picks as c_int))
            }
            Kind::Confidence => pipe!(coli_cuda_pipe_confidence_stats(x, s, width)),
            Kind::Attention { kv_heads, tokens } => {
                let (k, v, gain) = (others, others.wrapping_add(other / 2), step.gain());
                let (t, hkv, stride) = (tokens as c_int, kv_heads as c_int, kv_heads * HEAD);
                pipe!(coli_cuda_pipe_attention(
                    x,
                    k,
                    v,
                    null(),
                    1,
                    s,
                    t,
                    h,
                    hkv,
                    d,
                    0,
                    stride,
                    HEAD,
                    gain
                ))
            }
            Kind::Mlp => {
                let layers: [_; MLP_LAYERS] = std::array::from_fn(|index| {
                    let weights = others.wrapping_add(index * other / MLP_LAYERS);
                    let bias = weights.wrapping_add(step.width * step.width);
                    MlpLayer { weights, bias, outputs: width, activation: TANH, scale: step.gain() }
                });
                pipe!(coli_cuda_pipe_mlp_fused(x, layers.as_ptr(), MLP_LAYERS as c_int, s, width))
            }
        }
    }

    /// Copies the host values of `x` to the resident `y`.
    pub fn refill(&self, y: &mut Target, x: &Source) -> Result<()> {
        let (target, source) = (y.pointer_to(1, x.host.len(), true), x.host.as_ptr());
        attempt!(
            self,
            coli_cuda_pipe_upload(DEVICE, target.cast(), source.cast(), size_of_val(x.host))
        )
    }
}
