// Moving tokens to their experts and back, in the layout of shared/moe.py. Nothing is atomic, so results repeat.
// STAGE picks the kernel, as each has a tile of its own.
#include "tiles.cuh"

#if STAGE == 0
// A block numbers one expert's assignments.
KERNEL moe_rank(ID* __restrict__ ids, int* __restrict__ ranks, int* __restrict__ counts, int assignments) {
  auto count = ct::zeros<Tile<int, 1, 1>>();
  for (int chunk : ct::irange(0, ct::ceildiv(assignments, COLUMNS))) {
    auto at = across<COLUMNS>(chunk);
    auto is_own = ct::load_masked(ids + at, at < assignments, ID(-1)) == ID(block());
    auto ones = ct::select(is_own, ct::ones<Tile<int, 1, COLUMNS>>(), ct::zeros<Tile<int, 1, COLUMNS>>());
    ct::store_masked(ranks + at, count + ct::partial_sum<1>(ones) - 1, is_own);
    count = count + ct::sum<1>(ones);
  }
  ct::store(counts + across<1>(block()), count);
}

#elif STAGE == 1
// Turns the ranks in `slots` into rows of the buffer, or -1 for an id that names no expert, and labels the tiles.
KERNEL moe_place(ID* __restrict__ ids, int* __restrict__ counts, int* __restrict__ slots, int* __restrict__ used_tiles,
                 int* __restrict__ tile_experts, int assignments, int experts) {
  auto at = down<ROWS>(block());
  auto everyone = across<COLUMNS>(0);
  auto tiles = (ct::load_masked(counts + everyone, everyone < experts, 0) + (TILE_M - 1)) / TILE_M;
  auto id = ct::load_masked(ids + at, at < assignments, ID(-1));
  auto is_real = (id >= ID(0)) & (id < ID(experts));
  auto expert = ct::element_cast<int>(id);
  auto rank = ct::load_masked(slots + at, is_real, 0);
  auto none = ct::zeros<Tile<int, ROWS, COLUMNS>>();
  auto own = ct::sum<1>(ct::select(everyone < expert, none + tiles, none)) * TILE_M + rank;
  ct::store_masked(slots + at, ct::select(is_real, own, ct::full<Tile<int, ROWS, 1>>(-1)), at < assignments);
  ct::store_masked(tile_experts + own / TILE_M, expert, is_real & (rank % TILE_M == 0));
  ct::store_masked(used_tiles + across<1>(0), ct::sum<1>(tiles), across<1>(block()) == 0);
}

#elif STAGE == 2
KERNEL moe_spread(Element* __restrict__ x, int* __restrict__ slots, Element* __restrict__ rows, int width, int stride) {
  int pieces = ct::ceildiv(width, COLUMNS), token = block() / pieces;
  auto feature = across<COLUMNS>(block() % pieces);
  auto inside = feature < whole(width);
  auto values = ct::load_masked(aligned(x) + i64(token) * whole(stride) + feature, inside);
  for (int choice : ct::irange(0, TOP_K)) {
    int slot = slots[token * TOP_K + choice];
    ct::store_masked(aligned(rows) + i64(slot) * whole(width) + feature, values, inside & (slot >= 0));
  }
}

#else
KERNEL moe_collect(Element* __restrict__ rows, int* __restrict__ slots, WEIGHT* __restrict__ weights,
                   Element* __restrict__ out, int width) {
  int pieces = ct::ceildiv(width, COLUMNS), token = block() / pieces;
  auto feature = across<COLUMNS>(block() % pieces);
  auto inside = feature < whole(width);
  auto total = filled<1, COLUMNS>(0);
  for (int choice : ct::irange(0, TOP_K)) {
    int at = token * TOP_K + choice, slot = slots[at];
    auto weight = gather(weights + across<1>(at), slot >= 0);
    total = total + weight * gather(aligned(rows) + i64(slot) * whole(width) + feature, inside & (slot >= 0));
  }
  scatter(aligned(out) + i64(token) * whole(width) + feature, total, inside);
}
#endif
