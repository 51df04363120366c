// Attention, grouped-query and absorbed, and the write to its cache.

#include "attention/attend_simt.cuh"
#include "attention/merge.cuh"
#include "attention/mla_absorb.cuh"
#include "attention/prepare_heads.cuh"

#if __CUDA_ARCH__ >= 800
#include "attention/attend_sliced.cuh"
#include "attention/attend_sm80.cuh"
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "attention/attend_sm90.cuh"
#include "attention/mla_absorb_sm90.cuh"
#endif
