//! Attention with no mask over joined rows on the host, as a vision encoder needs it.

use crate::backend::attention::{
    AttentionRequest, Batch, CacheLayout, CacheType, HeadLayout, Scoring, StridedHeads,
};
use crate::backend::cuda::params::MAX_HEAD_WIDTH;
use crate::device::Device;
use crate::error::{Result, check_up_to, ensure};
use crate::operand::{DeviceSpan, Input};

use super::arrays::MAX_COUNT;

/// Every row of `qkv[tokens, 3, heads, width]` attends to all of them. `output` is
/// `[tokens, heads, width]`. Both hold floats, as bytes so that they need not be aligned.
pub fn vision_attention(
    device: &Device,
    output: &mut [u8],
    qkv: &[u8],
    [tokens, heads, width]: [usize; 3],
    scale: f32,
) -> Result<()> {
    check_up_to("n", tokens, MAX_COUNT)?;
    check_up_to("heads", heads, MAX_COUNT)?;
    check_up_to("D", width, MAX_HEAD_WIDTH as usize)?;
    ensure!(tokens * heads <= MAX_COUNT, "n*heads overflows a 32-bit integer");
    let scoring = Scoring { causal: false, ..Scoring::causal(scale) };
    scoring.check()?;
    let row = heads * width;
    Input::Host(qkv).check_shape("qkv", tokens, 3 * row)?;
    Input::Host(output).check_shape("out", tokens, row)?;

    let backend = &mut *device.lock()?;
    let joined = backend.workspace(qkv.len() + output.len())?;
    let result = joined + qkv.len();
    backend.upload(joined, qkv)?;
    let part = |index: usize| {
        let offset = index * row * size_of::<f32>();
        // SAFETY: the workspace is ours while the device is locked, and is reused in stream order.
        Input::Device(unsafe { DeviceSpan::from_raw((joined + offset).0, qkv.len() - offset) })
    };
    let array = HeadLayout { width, page_stride: 0, token_stride: 3 * row, head_stride: width };
    let (element, keys, values) = (CacheType::F32, array, array);
    backend.attention(&AttentionRequest {
        layout: CacheLayout { element, heads, pages: 1, page_tokens: tokens, keys, values },
        cache: [part(1), part(2)],
        key: None,
        batch: Batch::uniform(1, tokens, tokens),
        scoring,
        heads,
        q: StridedHeads { address: joined, token_stride: 3 * row, head_stride: width },
        sinks: None,
        absorbed: None,
        may_round: false,
        output: result,
    })?;
    backend.download(result, output)
}
