//! Sizes the rings of the fused GEMV on Hopper, so that an SM holds blocks of two consecutive
//! launches, and never two of the same.
//!
//! The GPU puts a block wherever it fits. Two of one launch on an SM take nearly twice as long,
//! while another SM idles. So a launch takes more than half of an SM's shared memory, unless it
//! follows such a launch. Then it takes what that one leaves, on every SM.

use std::ops::Range;

use crate::backend::cuda::params::*;

const SM_SHARED_BYTES: u32 = 228 << 10;
/// What a block takes beside its dynamic shared memory.
const STATIC_BYTES: Range<u32> = (4 << 10)..(10 << 10);
/// With this much dynamic shared memory, two blocks do not fit an SM.
const WIDE_BYTES: u32 = SM_SHARED_BYTES / 2 - STATIC_BYTES.start + 256;
/// A launch of that kind takes more slots only within this.
const MOST_WIDE_BYTES: u32 = 130 << 10;
/// The dynamic shared memory of two blocks that do fit.
const PAIR_BYTES: u32 = SM_SHARED_BYTES - 2 * STATIC_BYTES.end;
const MIN_SLOTS: u32 = 2;

/// A round of tiles, and the most scale records that they can have.
pub(super) fn slot_bytes(layout: &Layout) -> u32 {
    let tiles = RING_ROUND_TILES / if layout.bits < u8::BITS { 1 } else { 2 };
    let records = if layout.resident().sub_scale_bits > 0 { 1 } else { tiles };
    tiles * TILE_ROWS * TILE_COLS * layout.bits / u8::BITS + records * layout.group_bytes
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rings {
    pub slots: u32,
    pub early_slots: u32,
    pub shared_bytes: u32,
}

impl Rings {
    /// For a launch after one with the rings `before`. They start at `offset`.
    pub fn after(before: Option<Self>, offset: u32, slot_bytes: u32) -> Self {
        let level = FUSED_GEMV_WARPS * slot_bytes;
        let within = |bytes: u32| (bytes.saturating_sub(offset) / level).min(RING_MAX_SLOTS);
        let before = before.map(|rings| rings.shared_bytes);
        let room = before.map_or(0, |taken| PAIR_BYTES.saturating_sub(taken));
        let narrow = before >= Some(WIDE_BYTES) && within(room) >= MIN_SLOTS;
        let slots = within(if narrow { room } else { MOST_WIDE_BYTES }).max(MIN_SLOTS);
        let shared_bytes = (offset + slots * level).max(if narrow { 0 } else { WIDE_BYTES });
        // A launch that starts late has its row due at once, and its warps must not be left waiting
        // for the copy engine.
        let early_slots = if shared_bytes <= room { slots } else { 1 };
        Self { slots, early_slots, shared_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cuda::kernels::GemmKernels;
    use crate::formats::{Format, Spec};

    #[test]
    fn launches_pair_up_and_never_fit_beside_themselves_without_a_partner() {
        for format in Format::all(64) {
            let layout = Layout::of(Spec::new(format, 4096, 4096).unwrap());
            if matches!(layout.resident().kernels, GemmKernels::Floats | GemmKernels::Halves) {
                continue;
            }
            let mut before = None;
            for offset in [8 << 10, 4 << 10, FUSED_GEMV_SHARED_BYTES, 16 << 10, 16 << 10, 28 << 10]
            {
                let rings = Rings::after(before, offset, slot_bytes(&layout));
                let taken = before.map_or(0, |before: Rings| before.shared_bytes);
                let partnered = taken >= WIDE_BYTES && taken + rings.shared_bytes <= PAIR_BYTES;
                assert!(rings.shared_bytes >= WIDE_BYTES || partnered, "{format}");
                assert!(rings.shared_bytes <= RING_SHARED_BYTES, "{format}");
                assert!(slot_bytes(&layout).is_multiple_of(16), "{format}");
                before = Some(rings);
            }
        }
    }

    #[test]
    fn only_a_launch_that_starts_early_fills_its_rings_early() {
        let first = Rings::after(None, 8 << 10, 2304);
        let second = Rings::after(Some(first), 4 << 10, 2304);
        assert_eq!([first, second].map(|rings| (rings.early_slots, rings.slots)), [(1, 3), (2, 2)]);
    }
}
