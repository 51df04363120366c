// Quantizes activation rows for a GEMM, with a gather and a SiLU gate or an RMS norm as prologue.
//
// A block takes one row and holds it in registers between finding the amax and rounding, because
// the row may lie in host memory, where a second read would cross the bus again. Device memory
// would idle meanwhile, so further blocks ask L2 for the first weights. Rounding binds an
// SM, so a few long rows in device memory have several blocks each, which find the same amax and
// round a part.
#pragma once

#include "arch/memory.cuh"
#include "gemm/round_row.cuh"

// `block` counts from the first that has no row.
DEVICE void prefetch_weights(const L2Prefetch& start, uint32_t block) {
    const CachePolicy policy(false);
    const uint32_t requests = start.matrices * start.pieces;
    const uint32_t warps = L2_PREFETCH_BLOCKS * (blockDim.x / kLanes);
    for (uint32_t i = warp_id() * L2_PREFETCH_BLOCKS + block; i < requests; i += warps) {
        const uint32_t offset = i % start.pieces * L2_PREFETCH_PIECE_BYTES;
        prefetch_to_l2(start.weights[i / start.pieces] + offset, L2_PREFETCH_PIECE_BYTES, policy);
    }
}

// The blocks past the rows bring the table of jobs to the device, and prefetch.
DEVICE void assist_gemms(const QuantizeParams& p, uint32_t block) {
    if (p.l2_prefetch.pieces > 0) {
        prefetch_weights(p.l2_prefetch, block);
    }
    for (uint32_t i = threadIdx.x; block == 0 && i < p.job_count; i += blockDim.x) {
        const uint4 job = as<uint4>(p.host_jobs)[i];
        pdl_wait();
        as<uint4>(p.device_jobs)[i] = job;
    }
}

DEVICE RowPlace place_of_row(const QuantizeParams& p, uint32_t row) {
    if (p.places) {
        return p.places[row];
    }
    const QuantizeRun& run = likely_entry_of_block(p.runs, p.run_count, row);
    const uint32_t index = row - run.first_block;
    return {run.input_row + index, run.first_group * GROUP_TOKENS + index};
}

template <bool Held>
DEVICE void quantize_share(const QuantizeParams& p, const InputRow& input, uint32_t slot) {
    const uint32_t part_mask = (1 << p.row_block_shift) - 1;
    const uint32_t part = blockIdx.x & part_mask;
    RowShare<QUANTIZE_THREAD_COLS / 4, Held> row(input);
    BlockReducer block;
    RowScale scale = {row.find_largest(block, [] {})};
    const auto write_part = [&](auto write) {
        row.each_vec4([&](int place, uint32_t col, float4 vec4, uint32_t) {
            if ((place & part_mask) == part && col < p.stages * STAGE_COLS) {
                write(col, vec4);
            }
        });
    };
    if (p.order == Order::Floats) {
        const float factor = row.norm_factor();
        float4* target = as<float4>(p.activations + float_slot_offset(slot, p.stages));
        return write_part([&](uint32_t col, float4 vec4) {
            target[col / 4] =
                each_of(vec4, [&](float value) { return col < p.cols ? value * factor : 0.0f; });
        });
    }
    // One of the row's blocks records what they all find, in the warp that has the least to round.
    Outlier* list = part == part_mask ? outlier_list(p, slot) : nullptr;
    const uint32_t near_vec4s = block.sum(count_near_vec4s(scale.amax, row));
    scale.settle(p.rounding, near_vec4s, row, block, list);
    if (list != nullptr && threadIdx.x >= blockDim.x - kLanes) {
        const float stored = scale.stored_amax(row.norm_factor());
        if (lane_id() == 0) {
            p.amaxes[slot] = stored;
            *list = {scale.outliers, stored};
        }
    }
    const auto write_planes = [&](auto planes) {
        const uint32_t token = slot % GROUP_TOKENS;
        const uint32_t col = lane_id() * 4;
        const bool swizzled = p.order != Order::LaneLimbs && p.order != Order::LaneHalves;
        uint8_t* group =
            p.activations + group_stage_offset(slot / GROUP_TOKENS, 0, p.stages, planes.kCount);
        constexpr bool kDigits = std::is_same_v<decltype(planes), DigitPlanes>;
        const uint32_t position = kDigits    ? digit_position(token, col)
                                  : swizzled ? swizzled_position(token, col)
                                             : lane_position(col);
        uint8_t* start = group + token * STAGE_COLS + position;
        const PlaneWriter<decltype(planes)> writer(p.rounding, scale.limit(), start);
        write_part([&](uint32_t col, float4 vec4) { writer.write(col, vec4); });
        const auto write_run_sums = [&](auto where) {
            using Where = decltype(where);
            uint8_t* sums = group + Where::kSumsOffset + token * sizeof(typename Where::Sums);
            write_part([&](uint32_t col, float4 vec4) {
                writer.template write_run_sums<Where>(col, vec4, sums);
            });
        };
        constexpr int kCount = decltype(planes)::kCount;
        if ((kCount == MAX_LIMBS || kDigits) && p.offset_cols & kLongRunCols) {
            write_run_sums(GroupPlanes<kCount, kLongRunCols>{});
        }
        if ((kCount == MAX_LIMBS || kDigits) && p.offset_cols & kMinimumBlockCols) {
            using Where = GroupPlanes<kCount, kMinimumBlockCols>;
            uint8_t* line = group + Where::kSumsOffset + token * sizeof(uint4);
            if (swizzled) {
                write_part([&](uint32_t col, float4 vec4) {
                    writer.template write_sum_digits<Where>(col, vec4, line);
                });
            } else {
                write_run_sums(Where{});
            }
        }
        if (kCount == MAX_LIMBS && p.offset_cols & kShortRunCols) {
            write_run_sums(GroupPlanes<MAX_LIMBS, kShortRunCols>{});
        }
    };
    if (p.order == Order::LaneLimbs || p.order == Order::SwizzledLimbs) {
        return write_planes(GroupPlanes<MAX_LIMBS>{});
    }
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if (p.order == Order::Digits) {
        return write_planes(DigitPlanes{});
    }
    if (p.order == Order::RoundedHalves) {
        return write_planes(GroupPlanes<ROUNDED_PLANES>{});
    }
#endif
#if __CUDA_ARCH__ >= 750
    write_planes(GroupPlanes<HALF_PLANES>{});
#endif
}

template <bool Held>
DEVICE void quantize_row(const QuantizeParams& p) {
    pdl_trigger();
    const uint32_t row = blockIdx.x >> p.row_block_shift;
    if (row >= p.rows) {
        return assist_gemms(p, blockIdx.x - (p.rows << p.row_block_shift));
    }
    if (p.places) {
        pdl_wait();
    }
    const RowPlace place = place_of_row(p, row);
    if (place.slot == NO_ROW) {
        return;
    }
    const uint64_t offset = place.input_row * p.input_stride;
    InputRow input = {p.input + offset, p.gate ? p.gate + offset : nullptr, p.rounding.norm,
                      p.rounding.eps, p.cols};
    input.whole = p.cols % 4 == 0 && is_aligned<float4>(input.input) &&
                  is_aligned<float4>(input.gate) && is_aligned<float4>(input.norm);
    pdl_wait();
    quantize_share<Held>(p, input, place.slot);
}

KERNEL(quantize, QuantizeParams, QUANTIZE_MAX_THREADS, 0, 1, quantize_row<true>)
KERNEL(quantize_long, QuantizeParams, QUANTIZE_MAX_THREADS, 0, 1, quantize_row<false>)
