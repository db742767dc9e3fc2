// Unpacking a whole weight of codebook4. The tile languages have no cheap look-up, and here it is one shuffle.
// The launcher defines THREADS, OWN_WORDS, and STACKED as 1 for experts.
#include "quantized_weight.cuh"

// A thread takes OWN_WORDS words of codes, and asks for all of them before it unpacks the first.
extern "C" __global__ void __launch_bounds__(THREADS)
dequantize(const __grid_constant__ Weight weight, uint4* out, u32 rows, u32 words_in_row, u32 words) {
  const float entry = __ldg(weight.codebook + lane() % 16);
  const u32 first = blockIdx.x * OWN_WORDS * THREADS + threadIdx.x;
  u32 codes[OWN_WORDS], bits[OWN_WORDS];
  float nested_scales[OWN_WORDS];
#pragma unroll
  for (int i = 0; i < OWN_WORDS; ++i) {
    const u32 index = min(first + i * THREADS, words - 1), word = index % words_in_row, of_all = index / words_in_row;
    const u32 expert = STACKED ? of_all / rows : 0, row = weight.first_row + of_all - expert * rows;
    const Strides& strides = weight.of_scales;
    const u32 scale = expert * strides.expert + row / BLOCK_ROWS * strides.row + word / 4 / GROUP * strides.column;
    const char* own_row = weight.codes + expert * weight.of_codes.expert + row * weight.of_codes.row;
    codes[i] = __ldg(reinterpret_cast<const u32*>(own_row) + word);
    bits[i] = __ldg(weight.scales + scale);
    if constexpr (NESTED) nested_scales[i] = __ldg(weight.nested_scales + scale / NESTED_BLOCK);
  }
#pragma unroll
  for (int i = 0; i < OWN_WORDS; ++i) {
    float values[8], scale = SCALE::widen(bits[i]);
    if constexpr (NESTED)
      scale = __ldg(weight.nested_codebook + bits[i]) * nested_scales[i] + __ldg(weight.nested_offset);
#pragma unroll
    for (int j = 0; j < 8; ++j) values[j] = __shfl_sync(WHOLE_WARP, entry, codes[i] >> 4 * (j ^ 1) & 15) * scale;
    if (first + i * THREADS < words)
      out[first + i * THREADS] = {Element::pack(values), Element::pack(values + 2),
                                  Element::pack(values + 4), Element::pack(values + 6)};
  }
}
