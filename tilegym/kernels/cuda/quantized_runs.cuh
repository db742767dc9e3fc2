// Bringing a quantised weight into registers as Elements. A thread takes a *run* of 64 codes in one row, and a warp the
// same columns of 32 rows. A warp copies its runs to shared memory some steps ahead, and so waits for no other warp.
//
// The launcher defines DENSE_ROWS unless a row is strided.
#pragma once
#include "quantized_values.cuh"
#include "quantized_weight.cuh"
#include "small_loads.cuh"

constexpr int RUN = 64, RUN_PIECES = RUN * Format::BITS / 128, RUN_WORDS = 4 * RUN_PIECES;

// A *span* is a part of a run that is sure to share a scale.
constexpr int SPAN_PIECES = (GROUP & -GROUP) < RUN_PIECES ? (GROUP & -GROUP) : RUN_PIECES;
constexpr int RUN_SPANS = RUN_PIECES / SPAN_PIECES;

// A warp's runs, in shared memory. Each scale and each zero has a word.
struct PackedRuns {
  union {
    uint4 pieces[32 * RUN_PIECES];  // of dense rows
    u32 words[RUN_WORDS][32];       // of strided ones
  };
  u32 of_spans[RUN_SPANS][1 + HAS_ZEROS + NESTED][32];  // the scale, the zero and the nested scale
  u16 shifts[RUN_SPANS][32];                            // in a byte each: where in their words the first two lie

  // The swizzle puts the same piece of eight rows in different banks.
  static DEVICE u32 place(u32 row, u32 piece) { return row * RUN_PIECES + (piece ^ row * RUN_PIECES / 8 % RUN_PIECES); }
};

// A thread's run, in registers.
struct Run {
  alignas(16) u32 codes[RUN_WORDS];
  float scales[RUN_SPANS];
  u32 zeros[RUN_SPANS];
};

// Runs that overhang the weight repeat its last row, or a row's last piece. They meet zeros, or make unused sums.
class RunReader {
  static constexpr u32 ZEROS_PER_ELEMENT = 8 * sizeof(Format::Zeros) / Format::BITS;  // they are packed down the rows
  const Weight& weight;
  const int rows, pieces;
  float codebook[16], nested_offset;

  DEVICE u32 stored_row(int row) const { return static_cast<u32>(weight.first_row) + min(row, rows - 1); }
  DEVICE const char* codes_of(u32 row) const { return weight.codes + u64{row} * static_cast<u32>(weight.of_codes.row); }

  static DEVICE u32 index(const Strides& strides, u32 row, u32 column) {
    return row * static_cast<u32>(strides.row) + column * static_cast<u32>(strides.column);
  }

  // Starts copying the word around an element, and returns the bit at which that begins.
  template <class T>
  static DEVICE u32 start_word(u32& to, const T* element) {
    start_word_load_if<WHOLE_WORDS>(true, to, element);
    return sizeof(T) < 4 ? reinterpret_cast<u64>(element) % 4 * 8 : 0;
  }

 public:
  DEVICE RunReader(const Weight& weight, int rows, int pieces) : weight(weight), rows(rows), pieces(pieces) {
#pragma unroll
    for (int i = 0; i < 16; ++i) codebook[i] = Format::HAS_TABLE ? __ldg(weight.codebook + i) : 0;
    nested_offset = NESTED ? __ldg(weight.nested_offset) : 0;
  }

  // Neighbouring lanes copy neighbouring bytes: along a row if it is dense, and else down the rows, as GPTQ has them.
  DEVICE void start(PackedRuns& to, int first_row, int first_column) const {
    const int first_piece = static_cast<u32>(first_column) / (RUN / RUN_PIECES);
    const u32 own_row = stored_row(first_row + lane()), block = own_row / BLOCK_ROWS;
    if constexpr (DENSE_ROWS) {
      const u32 piece = threadIdx.x % RUN_PIECES, in_row = 16 * min(first_piece + piece, pieces - 1);
#pragma unroll
      for (int i = 0; i < RUN_PIECES; ++i) {
        const u32 row = (32 * i + threadIdx.x % 32) / RUN_PIECES;
        start_small_load_if<16>(true, shared_address(&to.pieces[PackedRuns::place(row, piece)]),
                                codes_of(stored_row(first_row + row)) + in_row);
      }
    } else {
#pragma unroll
      for (int i = 0; i < RUN_WORDS; ++i) {
        const u32 word = 4 * min(first_piece + i / 4, pieces - 1) + i % 4;
        start_small_load_if<4>(true, shared_address(&to.words[i][lane()]),
                               codes_of(own_row) + u64{word} * static_cast<u32>(weight.of_codes.column));
      }
    }
#pragma unroll
    for (int span = 0; span < RUN_SPANS; ++span) {
      const u32 group = min(first_piece + span * SPAN_PIECES, pieces - 1) / u32{GROUP};
      const u32 scale = index(weight.of_scales, block, group);
      auto& words = to.of_spans[span];
      if constexpr (NESTED) start_word(words[1 + HAS_ZEROS][lane()], weight.nested_scales + scale / NESTED_BLOCK);
      u32 shifts = start_word(words[0][lane()], weight.scales + scale);
      if constexpr (HAS_ZEROS) {
        const Format::Zeros* zeros = weight.zeros + index(weight.of_zeros, block / ZEROS_PER_ELEMENT, group);
        shifts += start_word(words[1][lane()], zeros) + block % ZEROS_PER_ELEMENT * Format::BITS << 8;
      }
      if (sizeof(SCALE::Bits) < 4 || HAS_ZEROS) to.shifts[span][lane()] = shifts;
    }
  }

  DEVICE Run read(const PackedRuns& from, const float* nested_codebook) const {
    Run run;
#pragma unroll
    for (int i = 0; i < RUN_WORDS; ++i) {
      if (!DENSE_ROWS) run.codes[i] = from.words[i][lane()];
      else if (i % 4 == 0) reinterpret_cast<uint4&>(run.codes[i]) = from.pieces[PackedRuns::place(lane(), i / 4)];
    }
#pragma unroll
    for (int span = 0; span < RUN_SPANS; ++span) {
      const auto& words = from.of_spans[span];
      const u32 shifts = from.shifts[span][lane()];
      const SCALE::Bits bits = words[0][lane()] >> (sizeof(SCALE::Bits) < 4 ? shifts % 32 : 0);
      run.scales[span] = SCALE::widen(bits), run.zeros[span] = Format::USUAL_ZERO;
      if constexpr (HAS_ZEROS) run.zeros[span] = words[1][lane()] >> (shifts >> 8) & (1 << Format::BITS) - 1;
      if constexpr (NESTED)
        run.scales[span] = nested_codebook[bits] * __uint_as_float(words[1 + HAS_ZEROS][lane()]) + nested_offset;
    }
    return run;
  }

  DEVICE void unpack(const Run& run, u32 (&pairs)[RUN / 2]) const {
#pragma unroll
    for (int span = 0; span < RUN_SPANS; ++span) {
      const BlockValues<Format> values(run.scales[span], run.zeros[span], codebook);
#pragma unroll
      for (int i = 4 * span * SPAN_PIECES; i < 4 * (span + 1) * SPAN_PIECES; ++i)
        values.unpack(run.codes[i], pairs + i * WORD_PAIRS);
    }
  }
};
