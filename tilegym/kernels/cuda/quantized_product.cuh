// A cluster's product of up to TOKENS rows of x with a run of a quantised weight's rows. The time should be that of
// reading the codes, which at 4 bits leaves about five instructions for each. So even one token takes tensor cores.
//
// x stands still, and the weight streams by. Each warp keeps its own columns of x in registers, and has those columns
// of the next STAGES tiles on their way to shared memory:
//
//                       block 0 of the cluster         block 1
//     x         | warp 0 | warp 1 | ... | last warp | warp 0 | ...
//     tile 0    |         being multiplied          |       a tile's sums are added up over the warps,
//     tile 1    |            on its way             |       and sent to block `tile % CLUSTER`
//     tile 2    |            on its way             |
//
// The first tiles are asked for before x exists, so the memory stays busy between one kernel and the next.
#pragma once
#include "chain.cuh"
#include "cluster.cuh"
#include "quantized_tiles.cuh"

constexpr int THREADS = 32 * WARPS, TOKEN_TILES = (TOKENS + 7) / 8, TILE_SUMS = 16 * TOKENS;

// The launcher sizes it for the warps' slots, then for their parts of the sums, and then for the blocks' parts.
extern __shared__ __align__(128) Slot slots[][STAGES];

// Two neighbouring rows of a tile, for one token: two results, or a gate and its up.
struct RowPair {
  int token, tile, row, column;
};

class Multiplier {
  const int first_column, tiles;
  const TileReader reader;
  float *const of_warps, *const of_blocks;
  Terms x[TOKEN_TILES][PIECES];

 public:
  static DEVICE int first_piece(int rank = cluster_rank()) { return (rank * WARPS + warp()) * PIECES; }

  // It reads no x, so this may run before the kernel that writes x has ended.
  DEVICE Multiplier(const Weight (&weights)[2], int expert, int pieces, int first_column, int most_tiles, int width)
      : first_column(first_column),
        tiles(min(most_tiles, (width - first_column + TILE_COLUMNS - 1) / TILE_COLUMNS)),
        reader(weights, {expert, first_column, min(width - first_column, tiles * TILE_COLUMNS), first_piece(), pieces}),
        of_warps(reinterpret_cast<float*>(slots + WARPS)),
        of_blocks(of_warps + (TOKENS == 1 ? most_tiles : 2) * WARPS * TILE_SUMS) {
#pragma unroll 1
    for (int tile = 0; tile < STAGES; ++tile) start(tile, tile);
    if constexpr (CLUSTER > 1) cluster_arrive_relaxed();  // from now on, the others may write to this block
  }

  // `terms_of(token, i)` gives those that meet this warp's i-th word of a row. Tokens past the last repeat it.
  template <class TermsOf>
  DEVICE void load_x(int tokens, TermsOf terms_of) {
#pragma unroll
    for (int i = 0; i < TOKEN_TILES; ++i)
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece) {
        const int token = TOKENS == 1 ? 0 : min(8 * i + lane() / 4, tokens - 1);
        x[i][piece] = terms_of(token, 4 * piece + lane() % 4).in_the_formats_order();
      }
  }

  DEVICE void run(const Codebooks& codebooks) {
    if constexpr (CLUSTER > 1) cluster_wait();
#pragma unroll 1
    for (int tile = 0, stage = 0; tile < tiles; ++tile, stage = stage + 1 == STAGES ? 0 : stage + 1) {
      float sums[TOKEN_TILES][4] = {};
      await_small_loads<STAGES - 1>();
      __syncwarp();
      const Share share = reader.read(slots[warp()][stage], tile, codebooks);
      __syncwarp();
      start(tile + STAGES, stage);
      multiply(share, codebooks, sums);

      // One token's parts are small enough to wait for the end. Otherwise tiles take turns in two places.
      float* own = of_warps + ((TOKENS == 1 ? tile : tile % 2) * WARPS + warp()) * TILE_SUMS;
      if constexpr (TOKENS == 1) {
        if (lane() % 4 == 0) own[lane() / 4] = sums[0][0], own[lane() / 4 + 8] = sums[0][2];
      } else {
#pragma unroll
        for (int i = 0; i < TOKEN_TILES; ++i)
          reinterpret_cast<float4*>(own)[32 * i + lane()] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
        add_warps(tile, 1, of_warps + tile % 2 * WARPS * TILE_SUMS);
      }
    }
    if constexpr (TOKENS == 1) add_warps(0, tiles, of_warps);
    if constexpr (CLUSTER == 1) {
      __syncthreads();
    } else {
      cluster_arrive();
      cluster_wait();
    }
  }

  // The i-th of those that this block finishes. There are no more once `has` is false.
  DEVICE RowPair row_pair(u32 i) const {
    const int tile = i / (8 * TOKENS) * CLUSTER + cluster_rank(), row = i % 8 * 2;
    return {static_cast<int>(i / 8 % TOKENS), tile, row, first_column + tile * TILE_COLUMNS + (row >> GATED)};
  }
  DEVICE bool has(const RowPair& pair) const { return pair.tile < tiles; }

  // Of the pair's first row, or its second. Several tokens' sums lie as `mma` gave them.
  DEVICE float total(const RowPair& pair, int second) const {
    const u32 row = pair.row + second, token = pair.token;
    const u32 place = TOKENS == 1 ? row : token / 8 * 128 + row % 8 * 16 + token % 8 / 2 * 4 + row / 8 * 2 + token % 2;
    float sum = 0;
#pragma unroll
    for (int rank = 0; rank < CLUSTER; ++rank)
      sum += of_blocks[(pair.tile - cluster_rank() + rank) * TILE_SUMS + place];
    return sum;
  }

 private:
  // Past the last tile the group is empty, so a wait can always count back the same number of groups.
  DEVICE void start(int tile, int stage) const {
    reader.start(slots[warp()][stage], tile);
    end_group_of_small_loads();
  }

  // The four lanes of a row take a word of a piece each. So a product never mixes scales, and its sums can be scaled,
  // which is cheaper and more exact than to scale each weight.
  DEVICE void multiply(const Share& share, const Codebooks& codebooks, float (&sums)[TOKEN_TILES][4]) const {
#pragma unroll
    for (int span = 0; span < SPANS; ++span) {
      float scales[2], unscaled[TOKEN_TILES][4] = {};  // for the upper row, and the lower
      u32 origins[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int holder = span % 2 * 16 + 8 * half + lane() / 4;
        scales[half] = __shfl_sync(WHOLE_WARP, share.scales[span / 2], holder);
        origins[half] = HAS_ZEROS ? __shfl_sync(WHOLE_WARP, share.origins[span / 2], holder) : share.origins[0];
      }
#pragma unroll
      for (int piece = span * SPAN; piece < (span + 1) * SPAN; ++piece)
#pragma unroll
        for (int first = 0; first < WORD_PAIRS; first += 2) {
          u32 weights[2][2];
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            weights[half][0] = Format::pair(share.words[piece][half], first, origins[half], codebooks.pairs);
            weights[half][1] = Format::pair(share.words[piece][half], first + 1, origins[half], codebooks.pairs);
          }
#pragma unroll
          for (int i = 0; i < TOKEN_TILES; ++i) mma(unscaled[i], weights[0], weights[1], x[i][piece].pairs + first);
        }
#pragma unroll
      for (int i = 0; i < 4 * TOKEN_TILES; ++i) sums[i / 4][i % 4] += unscaled[i / 4][i % 4] * scales[i / 2 % 2];
    }
  }

  DEVICE void add_warps(int first_tile, int count, const float* parts) const {
    __syncthreads();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < count * TILE_SUMS; i += THREADS) {
      const u32 tile = first_tile + i / TILE_SUMS, place = i % TILE_SUMS;
      float sum = 0;
#pragma unroll
      for (int each = 0; each < WARPS; ++each) sum += parts[(i / TILE_SUMS * WARPS + each) * TILE_SUMS + place];
      float* to = of_blocks + (tile - tile % CLUSTER + cluster_rank()) * TILE_SUMS + place;
      *(CLUSTER == 1 ? to : in_block(tile % CLUSTER, to)) = sum;
    }
  }
};

// Zeros past the row's end. Another kernel may have written them a moment ago, so they must not come from the L1 cache.
DEVICE Terms load_terms(const Terms* row, int pieces, int own_word, int rank = cluster_rank()) {
  const int word = 4 * Multiplier::first_piece(rank) + own_word;
  Terms terms = {};
  if (word >= 4 * pieces) return terms;
  if constexpr (WORD_PAIRS == 2)
    reinterpret_cast<uint2&>(terms) = __ldcg(reinterpret_cast<const uint2*>(row + word));
  else
    reinterpret_cast<uint4&>(terms) = __ldcg(reinterpret_cast<const uint4*>(row + word));
  return terms;
}
