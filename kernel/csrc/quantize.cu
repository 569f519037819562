// One pass that turns Q, K and V, in any strides, into packed tiles. quantize.py is its specification.
#include "quantize_scores.cuh"
#include "quantize_values.cuh"
#include "statistics.cuh"

constexpr int kRowBytes = QK_DIM * sizeof(Element);
// As many as leave each thread the registers for its share of a tile of V.
constexpr int kResidentThreads =
    !ALIGNED || kRowBytes > 256 ? 256 : kRowBytes > 128 || !FAST || __CUDA_ARCH__ >= 1000 ? 512 : 768;

// One block per BLOCK_N tokens of one head of one tensor. Neighbouring blocks take neighbouring heads, which lie side
// by side in memory.
extern "C" __global__ void __launch_bounds__(BLOCK_N, kResidentThreads / BLOCK_N)
    int8_attention_quantize(const __grid_constant__ Buffers buffers, const __grid_constant__ Problem problem) {
    __shared__ Block smem;
    follow_previous_kernel();
    if (threadIdx.x < 4) smem.largest[threadIdx.x] = 0;
    const int head = blockIdx.x % problem.head_count, job = blockIdx.x / problem.head_count;
    const int query_job = job - 2 * problem.key_tiles;
    const int group = problem.group;
    if (query_job >= 0) quantize_queries(buffers, problem, head, query_job % group, query_job / group, smem);
    else if (job % 2) quantize_values(buffers, problem, head, job / 2, smem);
    else quantize_keys(buffers, problem, head, job / 2, smem);
}
