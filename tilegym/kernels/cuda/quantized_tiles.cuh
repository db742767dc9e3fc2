// Copying a quantised weight to shared memory as its checkpoint stores it. A *tile* is 16 rows.
// Each warp copies for itself, so it waits for no other: the same PIECES pieces of tile after tile.
// With a gate, a tile's even rows are the gate's and its odd rows are up's.
//
// The launcher defines GATED, and DENSE_ROWS unless a row is strided.
#pragma once
#include "quantized_weight.cuh"
#include "small_loads.cuh"

constexpr int TILE_COLUMNS = 16 >> GATED;  // of the result

// A *span* is a run of a warp's pieces that is sure to share a scale. PIECES is a power of 2.
constexpr int SPAN = (GROUP & -GROUP) < PIECES ? (GROUP & -GROUP) : PIECES, SPANS = PIECES / SPAN;
constexpr int OWN_SPANS = (SPANS + 1) / 2;  // a lane reads the scales of row `lane % 16`, for every other span

// Makes the compiler keep a value in a register. It would rather work it out again for every tile.
template <class T>
DEVICE T kept(T value) {
  if constexpr (sizeof(T) == 8) asm("" : "+l"(value));
  else asm("" : "+r"(value));
  return value;
}

// In shared memory.
struct Codebooks {
  u32 pairs[Format::HAS_TABLE ? 256 * 32 : 1];
  float nested[1 + GATED][NESTED ? 256 : 1];

  DEVICE void fill(const Weight (&weights)[2]) {
    if constexpr (NESTED)
      for (int i = threadIdx.x; i < 256 * (1 + GATED); i += blockDim.x)
        nested[i / 256][i % 256] = __ldg(weights[i / 256].nested_codebook + i % 256);
    if constexpr (Format::HAS_TABLE) {
      const float* codebook = weights[GATED * lane() / 4 % 2].codebook;  // of the rows that this lane multiplies
      for (int high = warp(); high < 16; high += WARPS)
#pragma unroll
        for (int low = 0; low < 16; ++low) {
          const float both[2] = {__ldg(codebook + high), __ldg(codebook + low)};
          pairs[(16 * high + low) * 32 + lane()] = Element::pack(both);
        }
    }
  }
};

// A warp's share of a tile, in shared memory. The least that can be copied is a word, so each scale has one.
struct Slot {
  uint4 codes[16 * PIECES];
  u32 words[1 + HAS_ZEROS + NESTED][OWN_SPANS][32];  // of scales, zeros and nested scales

  // In bytes. The swizzle puts the same piece of eight rows in different banks.
  static DEVICE u32 place(u32 row, u32 piece) {
    return 16 * (row * PIECES + (piece ^ (PIECES < 8 ? row / 2 % 4 : row % 8)));
  }

  // From an address to that of a later row or piece, if the steps share no bit with its own row and piece.
  static DEVICE u32 moved(u32 address, u32 rows, u32 pieces) {
    return (address ^ place(rows, pieces) % 128) + place(rows, pieces) / 128 * 128;
  }
};

// The same in registers.
struct Share {
  u32 words[PIECES][2];  // word `lane % 4` of each piece, in row `lane / 4` and the row 8 below
  float scales[OWN_SPANS];
  u32 origins[OWN_SPANS];
};

// What a warp reads: the rows for `columns` columns of the result, from `first_piece` of a row's `pieces` on.
struct Region {
  int expert, first_column, columns, first_piece, pieces;
};

// Where a lane finds the scales of its row, or their zeros.
template <class T>
struct PerBlock {
  const T* values;
  u32 row_stride, in_row[OWN_SPANS];

  DEVICE PerBlock(const T* values, const Strides& strides, Region region) : values(values), row_stride(strides.row) {
#pragma unroll
    for (int i = 0; i < OWN_SPANS; ++i) {
      const u32 group = min(region.first_piece + (2 * i + lane() / 16) * SPAN, region.pieces - 1) / u32{GROUP};
      in_row[i] = kept(region.expert * static_cast<u32>(strides.expert) + group * static_cast<u32>(strides.column));
    }
  }

  DEVICE u32 index(u32 row, int i) const { return row * row_stride + in_row[i]; }
  DEVICE u64 address(u32 row, int i) const { return reinterpret_cast<u64>(values + index(row, i)); }
  DEVICE void start_if(bool is_wanted, u32* word, u32 row, int i) const {
    start_word_load_if<WHOLE_WORDS>(is_wanted, *word, values + index(row, i));
  }
  DEVICE T read(const u32* word, u32 row, int i) const {
    return *reinterpret_cast<const T*>(reinterpret_cast<const char*>(word) + (sizeof(T) < 4 ? address(row, i) % 4 : 0));
  }
};

// Rows past the weight's last are not copied, and their sums are never used. Pieces past a row's end repeat its last,
// and meet zeros in x.
class TileReader {
  static constexpr u32 ZEROS_PER_ELEMENT = 8 * sizeof(Format::Zeros) / Format::BITS;  // they are packed down the rows
  const Region region;
  const PerBlock<SCALE::Bits> scales;
  const PerBlock<Format::Zeros> zeros;
  const float* const nested_scales;
  const float nested_offset;
  const u32 copied_place = kept(DENSE_ROWS ? Slot::place(own_row(), lane() % PIECES)
                                           : Slot::place(own_row(), 0) + lane() / 16 * 4);
  const u32 read_place = kept(Slot::place(lane() % 16, lane() / 16));
  const char* codes;
  u32 row_step, column_stride, word_stride, scales_row;

  // Neighbouring lanes copy neighbouring bytes: along a row if it is dense, and else down the rows, as GPTQ has them.
  static DEVICE int own_row() { return DENSE_ROWS ? lane() / PIECES : lane() % 16; }
  DEVICE u32 own_block(int tile) const { return (scales_row + tile * TILE_COLUMNS * row_step) / BLOCK_ROWS; }

  // With a gate, a lane may copy the codes of one weight and the scales of the other.
  DEVICE TileReader(const Weight& coded, const Weight& scaled, Region region)
      : region(region), scales(scaled.scales, scaled.of_scales, region), zeros(scaled.zeros, scaled.of_zeros, region),
        nested_scales(scaled.nested_scales), nested_offset(NESTED ? __ldg(scaled.nested_offset) : 0) {
    const Strides& strides = coded.of_codes;
    const i64 row = coded.first_row + (region.first_column + (own_row() >> GATED)) * coded.row_step;
    const int in_row = DENSE_ROWS ? 16 * min(region.first_piece + lane() % PIECES, region.pieces - 1) : 0;
    codes = kept(coded.codes + region.expert * strides.expert + row * strides.row + in_row);
    row_step = coded.row_step;
    column_stride = kept(static_cast<u32>(coded.row_step * strides.row));
    word_stride = strides.column;
    scales_row = kept(static_cast<u32>(scaled.first_row) + (region.first_column + (lane() % 16 >> GATED)) * row_step);
  }

 public:
  DEVICE TileReader(const Weight (&weights)[2], Region region)
      : TileReader(weights[GATED * own_row() % 2], weights[GATED * lane() % 2], region) {}

  DEVICE void start(Slot& slot, int tile) const {
    const int rows = (region.columns - tile * TILE_COLUMNS) << GATED;
    const u32 to = shared_address(slot.codes) + copied_place;
    const char* from = codes + u64{static_cast<u32>(tile * TILE_COLUMNS)} * column_stride;
    if constexpr (DENSE_ROWS) {
#pragma unroll
      for (int below = 0; below < 16; below += 32 / PIECES) {
        const char* lower = from + u64{column_stride} * (below >> GATED);
        start_small_load_if<16>(below < rows - own_row(), Slot::moved(to, below, 0), lower);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2 * PIECES; ++i) {
        const u32 word = 4 * min(region.first_piece + i / 2, region.pieces - 1) + i % 2 * 2 + lane() / 16;
        start_small_load_if<4>(own_row() < rows, Slot::moved(to, 0, i / 2) + i % 2 * 8, from + u64{word} * word_stride);
      }
    }
    const bool has_row = lane() % 16 < rows;
    const u32 block = own_block(tile);
#pragma unroll
    for (int i = 0; i < OWN_SPANS; ++i) {
      scales.start_if(has_row, &slot.words[0][i][lane()], block, i);
      if constexpr (HAS_ZEROS) zeros.start_if(has_row, &slot.words[1][i][lane()], block / ZEROS_PER_ELEMENT, i);
      if constexpr (NESTED) {
        const float* nested_scale = nested_scales + scales.index(block, i) / NESTED_BLOCK;
        start_small_load_if<4>(has_row, shared_address(&slot.words[1 + HAS_ZEROS][i][lane()]), nested_scale);
      }
    }
  }

  DEVICE Share read(const Slot& slot, int tile, const Codebooks& codebooks) const {
    const u32 block = own_block(tile);
    Share own;
#pragma unroll
    for (int piece = 0; piece < PIECES; piece += 2)
      load_matrices(own.words[piece], Slot::moved(shared_address(slot.codes) + read_place, 0, piece));
#pragma unroll
    for (int i = 0; i < OWN_SPANS; ++i) {
      const u32 bits = scales.read(&slot.words[0][i][lane()], block, i);
      u32 zero = Format::USUAL_ZERO;
      if constexpr (NESTED) {
        const float nested_scale = __uint_as_float(slot.words[1 + HAS_ZEROS][i][lane()]);
        own.scales[i] = codebooks.nested[GATED * lane() % 2][bits] * nested_scale + nested_offset;
      } else {
        own.scales[i] = SCALE::widen(bits);
      }
      if constexpr (HAS_ZEROS) {
        const u32 packed = zeros.read(&slot.words[1][i][lane()], block / ZEROS_PER_ELEMENT, i);
        zero = packed >> block % ZEROS_PER_ELEMENT * Format::BITS & (1 << Format::BITS) - 1;
      }
      own.scales[i] *= Format::UNIT, own.origins[i] = Format::origin(zero);
    }
    return own;
  }
};
