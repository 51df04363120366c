//! Sizes of the resident weight layout, which `kernels/formats/layout.cuh` describes.

use crate::backend::cuda::kernels::{Capabilities, Coding, GemmKernels};
use crate::backend::cuda::params::{
    Layout, MAX_SEGMENTS, MMA_WIDE_ROUND_TILES, STAGE_COLS, TILE_COLS, TILE_ROWS, WgmmaLoop,
};
use crate::formats::{FP8_BLOCK, Format, Spec};
use crate::settings::Tier;

/// A shorter segment would leave its warp more to set up than to do.
const MIN_SEGMENT_STAGES: u32 = 4;

/// The resident format of a matrix, and its group size if the caller chooses that.
fn coding_of(spec: Spec) -> (Coding, Option<usize>) {
    let coding = match spec.format() {
        Format::Q4Grouped { group } if group >= spec.cols() => Coding::Q4,
        Format::Q4Grouped { group: 32 } => Coding::Q4Group32,
        Format::Q4Grouped { group } => {
            let whole_tiles = group.is_power_of_two() && group >= TILE_COLS as usize;
            return (if whole_tiles { Coding::Q4Group64 } else { Coding::Q4AnyGroup }, Some(group));
        }
        Format::F32 => Coding::F32,
        Format::Q8 => Coding::Q8,
        Format::Q4 => Coding::Q4,
        Format::Q2 => Coding::Q2,
        Format::E8 => Coding::E8,
        Format::Mxfp4 => Coding::Mxfp4,
        Format::Fp8 => Coding::Fp8,
        Format::F16 => Coding::F16,
        Format::Bf16 => Coding::Bf16,
        Format::Q4_0 => Coding::Q4_0,
        Format::Q4_1 => Coding::Q4_1,
        Format::Q5_0 => Coding::Q5_0,
        Format::Q5_1 => Coding::Q5_1,
        Format::Q8_0 => Coding::Q8_0,
        Format::Q2K => Coding::Q2K,
        Format::Q3K => Coding::Q3K,
        Format::Q4K => Coding::Q4K,
        Format::Q5K => Coding::Q5K,
        Format::Q6K => Coding::Q6K,
        Format::Iq4Nl => Coding::Iq4Nl,
        Format::Iq4Xs => Coding::Iq4Xs,
        Format::GgufMxfp4 => Coding::GgufMxfp4,
    };
    (coding, None)
}

impl Layout {
    pub fn of(spec: Spec) -> Self {
        let (rows, cols) = (spec.rows() as u32, spec.cols() as u32);
        let (coding, group) = coding_of(spec);
        let resident = coding.resident();
        let (group_cols, group_shift) =
            match group.map_or(resident.group_cols, |group| group as u32) {
                0 => (cols, u32::BITS - 1),
                group => (group, if group.is_power_of_two() { group.ilog2() } else { 0 }),
            };
        let sub_scale_bits = resident.group_cols / TILE_COLS * resident.sub_scale_bits;
        let mut layout = Self {
            scales_offset: 0,
            rows,
            cols,
            bits: resident.bits,
            col_tiles: cols.div_ceil(TILE_COLS),
            group_cols,
            group_shift,
            groups: cols.div_ceil(group_cols),
            group_bytes: TILE_ROWS * (resident.scale_bytes + sub_scale_bits / u8::BITS),
            coding: coding as u32,
        };
        layout.scales_offset = layout.weight_bytes(spec.rows()) as u64;
        layout
    }

    /// Resident bytes of the weights of `rows` rows.
    pub fn weight_bytes(&self, rows: usize) -> usize {
        if self.resident().coding == Coding::F32 {
            return rows * (self.cols as usize).next_multiple_of(4) * size_of::<f32>();
        }
        let row_bytes = self.col_tiles as usize * (TILE_COLS * self.bits / 8) as usize;
        rows.next_multiple_of(TILE_ROWS as usize) * row_bytes
    }

    /// Resident bytes of the scales of `rows` rows.
    pub fn scale_bytes(&self, rows: usize) -> usize {
        self.groups as usize
            * match self.resident().coding {
                Coding::Fp8 => rows.div_ceil(FP8_BLOCK) * size_of::<f32>(),
                _ => rows.div_ceil(TILE_ROWS as usize) * self.group_bytes as usize,
            }
    }

    pub fn bytes(&self) -> usize {
        self.scales_offset as usize + self.scale_bytes(self.rows as usize).max(self.overrun_bytes())
    }

    /// How far past the last codes a kernel may read. Unless there are few rows, the scales lie there.
    fn overrun_bytes(&self) -> usize {
        let tiles = if self.has_wide_blocks() { MMA_WIDE_ROUND_TILES - 1 } else { 0 };
        (tiles * TILE_ROWS * TILE_COLS * self.bits / 8) as usize
    }

    /// Whether the `mma.sync` GEMM runs as one wide block on each SM.
    pub fn has_wide_blocks(&self) -> bool {
        matches!(self.resident().coding, Coding::Q4 | Coding::Q2)
    }

    /// Whether a row's sum is one integer, which any segments give.
    pub fn has_exact_sums(&self) -> bool {
        self.resident().wgmma == WgmmaLoop::RowScale
    }

    /// The kernels that can read this matrix on a device.
    pub fn kernels(&self, capabilities: &Capabilities) -> GemmKernels {
        match (self.resident().coding, self.resident().kernels) {
            (Coding::E8, _) if !capabilities.signed_grid => GemmKernels::Floats,
            (Coding::Fp8, _) if !capabilities.e4m3 => GemmKernels::Floats,
            (_, GemmKernels::Halves) if capabilities.tier < Tier::Mma => GemmKernels::Floats,
            (_, kernels) => kernels,
        }
    }

    pub fn stages(&self) -> u32 {
        self.cols.div_ceil(STAGE_COLS)
    }

    /// Depends on no batch, because segments fix the order of grouped sums. The GEMV needs
    /// whole records where they have sub-scales.
    pub fn segment_stages(&self) -> u32 {
        let has_sub_scales = self.resident().sub_scale_bits > 0;
        let unit = if has_sub_scales { self.group_cols / STAGE_COLS } else { 1 };
        self.stages().div_ceil(MAX_SEGMENTS).max(MIN_SEGMENT_STAGES).next_multiple_of(unit)
    }

    pub fn segments(&self) -> u32 {
        self.stages().div_ceil(self.segment_stages())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grouped(group: usize, cols: usize) -> Layout {
        Layout::of(Spec::new(Format::Q4Grouped { group }, cols, 16).unwrap())
    }

    #[test]
    fn model_shapes_have_no_padding() {
        for format in
            [Format::F32, Format::Q8, Format::Q4, Format::Q2, Format::Q4Grouped { group: 64 }]
        {
            for (cols, rows) in [(6144, 2048), (576, 1536), (2880, 2880), (512, 28672)] {
                let spec = Spec::new(format, cols, rows).unwrap();
                assert_eq!(Layout::of(spec).bytes(), spec.bytes(), "{spec}");
            }
        }
    }

    #[test]
    fn table_formats_cost_what_callers_pack() {
        for format in [Format::E8, Format::Mxfp4, Format::Fp8] {
            for (cols, rows) in [(6144, 2048), (2048, 6144), (512, 28672), (7168, 576)] {
                let spec = Spec::new(format, cols, rows).unwrap();
                assert_eq!(Layout::of(spec).bytes(), spec.bytes(), "{spec}");
            }
        }
    }

    #[test]
    fn a_small_matrix_has_room_for_a_whole_round_of_loads() {
        let bytes = |format| Layout::of(Spec::new(format, 64, 16).unwrap()).bytes();
        assert_eq!([Format::Q4, Format::Q2, Format::Q8].map(bytes), [4 * 512, 4 * 256, 1024 + 64]);
    }

    #[test]
    fn only_groups_of_whole_steps_reach_the_integer_kernels() {
        let codings = [1, 16, 32, 64, 96, 256, 1000, 5000]
            .map(|group| grouped(group, 1000).resident().coding);
        let (any, g32, g64, row) =
            (Coding::Q4AnyGroup, Coding::Q4Group32, Coding::Q4Group64, Coding::Q4);
        assert_eq!(codings, [any, any, g32, g64, any, g64, row, row]);
    }
}
