// Matrix products on the tensor cores. A warpgroup of four warps multiplies 64 rows, and goes on while that runs.
//
// A warp owns 16 of the rows. Of each 8 columns, a thread holds two neighbours in row `lane / 4` and then the same two
// in the row 8 below. Both the fp32 sums and a left operand in registers follow that order, so one product's result,
// rounded in pairs, is the next one's operand.
#pragma once
#include "copies.cuh"

constexpr int PANEL_COLUMNS = 64;
constexpr int DEPTH = 16;  // terms that one instruction adds to each sum
constexpr int WARP_ROWS = 16, WARPGROUP_ROWS = 64;

// A matrix of 16-bit elements in shared memory, as the copy engine writes it and the tensor cores read it: in panels of
// 128-byte rows, whose 16-byte chunks are permuted by the row's number so that a column spreads over all banks.
// The columns may end within the last panel: the copy engine moves it whole, and no product reads the rest.
template <int ROWS, int COLUMNS>
struct alignas(1024) SharedTile {
  static constexpr int PANELS = (COLUMNS + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
  uint4 chunks[PANELS][ROWS][8];

  DEVICE u32 address(int row, int chunk) const { return shared_address(&chunks[chunk / 8][row][chunk % 8 ^ row % 8]); }

  // For the tensor cores: the start, then the strides between panels and between groups of 8 rows, in chunks.
  DEVICE u64 descriptor(int panel, int row, int chunk) const {
    constexpr u64 SWIZZLED = 1ull << 62;
    const u32 start = shared_address(this) % (1 << 18) / 16 + (panel * ROWS + row) * 8 + chunk;
    return SWIZZLED | u64{8 * 8} << 32 | start + (ROWS * 8 << 16);
  }

  // Has the copy engine fill it. The caller announces the bytes.
  DEVICE void start_loading(const TensorMap& from, Corner at, Barrier& arrived) {
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      start_load(chunks[panel], from, {at.batch, at.head, at.token, at.feature + panel * PANEL_COLUMNS}, arrived);
  }

  // Moves a warp's 16 rows, from `first_row` on, to or from the order in which its threads hold them.
  DEVICE void read(int first_row, u32 (&words)[COLUMNS / 4]) const {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; i += 4)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                   : "r"(address(first_row + lane % 16, i / 2 + lane / 16)) : "memory");
  }
  DEVICE void write(int first_row, const u32 (&words)[COLUMNS / 4]) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; i += 4)
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
                   ::"r"(words[i]), "r"(words[i + 1]), "r"(words[i + 2]), "r"(words[i + 3]),
                   "r"(address(first_row + lane % 16, i / 2 + lane / 16)) : "memory");
  }

  // Stores them to global memory, by way of this tile. Each warp sends off its own rows, so it waits for no other.
  DEVICE void send(int first_row, const u32 (&words)[COLUMNS / 4], const TensorMap& out, Corner at) {
    await_stores();
    __syncwarp();
    write(first_row, words);
    publish_to_copy_engine();
    __syncwarp();
    if (is_elected()) {
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel)
        start_store(out, {at.batch, at.head, at.token, at.feature + panel * PANEL_COLUMNS}, chunks[panel][first_row]);
    }
    __syncwarp();  // or ptxas takes the caller's loop for divergent, and moves its addresses out of uniform registers
  }
};

// Known to be the same in all of a warp's threads, a value can live in the registers that address the tensor cores.
DEVICE int uniform(int x) { return __shfl_sync(WHOLE_WARP, x, 0); }

// Which of its two rows a thread's i-th sum is in, and how far right of its first one.
DEVICE constexpr int row_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// The instruction names each of its registers, so these spell out the lists.
#define FOUR(x, i) "+f"(x[i]), "+f"(x[i + 1]), "+f"(x[i + 2]), "+f"(x[i + 3])
#define EIGHT(x, i) FOUR(x, i), FOUR(x, i + 4)
#define SIXTEEN(x, i) EIGHT(x, i), EIGHT(x, i + 8)
#define THIRTY_TWO(x) SIXTEEN(x, 0), SIXTEEN(x, 16)
#define FIRST_24 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23"
#define FIRST_32 FIRST_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NEXT_8 "%32, %33, %34, %35, %36, %37, %38, %39"
#define NEXT_16 NEXT_8 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NEXT_24 NEXT_16 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NEXT_32 NEXT_24 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(shape) "wgmma.mma_async.sync.aligned." shape ".f32." NAME_OF(ELEMENT) "." NAME_OF(ELEMENT)

// One instruction, for so many columns. It sums down the rows of `right`, or else along them. `left` is in registers,
// or is a descriptor too, and may then be transposed. A to G are the numbers of the operands that follow the sums.
#define DEFINE_WGMMA(COLUMNS, SUMS, A, B, C, D, E, F, G, ...)                                                  \
  template <bool DOWN_ROWS>                                                                                    \
  DEVICE void wgmma(float (&sums)[COLUMNS / 2], const u32* left, u64 right, bool accumulates) {                \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #F ", 0; " WGMMA("m64n" #COLUMNS "k16") " {" SUMS    \
                 "}, {%" #A ", %" #B ", %" #C ", %" #D "}, %" #E ", adds, 1, 1, %" #G "; }"                    \
                 : __VA_ARGS__                                                                                 \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(int{accumulates}),  \
                   "n"(int{DOWN_ROWS}));                                                                       \
  }                                                                                                            \
  template <bool DOWN_ROWS, bool TRANSPOSES_LEFT = false>                                                      \
  DEVICE void wgmma(float (&sums)[COLUMNS / 2], u64 left, u64 right, bool accumulates) {                       \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #C ", 0; " WGMMA("m64n" #COLUMNS "k16") " {" SUMS    \
                 "}, %" #A ", %" #B ", adds, 1, 1, %" #D ", %" #E "; }"                                        \
                 : __VA_ARGS__                                                                                 \
                 : "l"(left), "l"(right), "r"(int{accumulates}), "n"(int{TRANSPOSES_LEFT}),                    \
                   "n"(int{DOWN_ROWS}));                                                                       \
  }

DEFINE_WGMMA(48, FIRST_24, 24, 25, 26, 27, 28, 29, 30, SIXTEEN(sums, 0), EIGHT(sums, 16))
DEFINE_WGMMA(64, FIRST_32, 32, 33, 34, 35, 36, 37, 38, THIRTY_TWO(sums))
DEFINE_WGMMA(80, FIRST_32 ", " NEXT_8, 40, 41, 42, 43, 44, 45, 46, THIRTY_TWO(sums), EIGHT(sums, 32))
DEFINE_WGMMA(96, FIRST_32 ", " NEXT_16, 48, 49, 50, 51, 52, 53, 54, THIRTY_TWO(sums), SIXTEEN(sums, 32))
DEFINE_WGMMA(112, FIRST_32 ", " NEXT_24, 56, 57, 58, 59, 60, 61, 62, THIRTY_TWO(sums), SIXTEEN(sums, 32),
             EIGHT(sums, 48))
DEFINE_WGMMA(128, FIRST_32 ", " NEXT_32, 64, 65, 66, 67, 68, 69, 70, THIRTY_TWO(sums), SIXTEEN(sums, 32),
             SIXTEEN(sums, 48))

// LENGTH of the registers, from `first` on.
template <int LENGTH, class T, int N>
DEVICE auto part_of(T (&registers)[N], int first) -> T (&)[LENGTH] {
  return *reinterpret_cast<T(*)[LENGTH]>(registers + first);
}

template <int N>
DEVICE void round_pairs(u32 (&words)[N / 2], const float (&sums)[N], float factor = 1) {
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    const float pair[] = {sums[i] * factor, sums[i + 1] * factor};
    words[i / 2] = Element::pack(pair);
  }
}

// The compiler does not know when the tensor cores touch registers. This keeps it from moving their uses past here.
template <int N>
DEVICE void pin(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int N>
DEVICE void pin(u32 (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

DEVICE void open_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void close_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Starts `sums = left @ right.T`.
template <int ROWS, int COLUMNS>
DEVICE void start_product_with_transpose(float (&sums)[ROWS / 2], u32 (&left)[COLUMNS / 4],
                                         const SharedTile<ROWS, COLUMNS>& right) {
  open_product();
#pragma unroll
  for (int i = 0; i < COLUMNS / DEPTH; ++i)
    wgmma<false>(sums, left + 4 * i, right.descriptor(i / 4, 0, i % 4 * 2), i > 0);
  close_product();
}

// The same, for the 64 rows of a tile from `first_row` on.
template <int LEFT_ROWS, int ROWS, int COLUMNS>
DEVICE void start_product_with_transpose(float (&sums)[ROWS / 2], const SharedTile<LEFT_ROWS, COLUMNS>& left,
                                         int first_row, const SharedTile<ROWS, COLUMNS>& right) {
  open_product();
#pragma unroll
  for (int i = 0; i < COLUMNS / DEPTH; ++i)
    wgmma<false>(sums, left.descriptor(i / 4, first_row, i % 4 * 2), right.descriptor(i / 4, 0, i % 4 * 2), i > 0);
  close_product();
}

// Starts `sums += left @ right`.
template <int ROWS, int COLUMNS>
DEVICE void start_adding_product(float (&sums)[COLUMNS / 2], u32 (&left)[ROWS / 4],
                                 const SharedTile<ROWS, COLUMNS>& right) {
  pin(sums);
  pin(left);
  open_product();
#pragma unroll
  for (int i = 0; i < ROWS / DEPTH; ++i) {
    constexpr int WIDTH = COLUMNS < 128 ? COLUMNS : 128;
#pragma unroll
    for (int column = 0; column < COLUMNS; column += WIDTH)
      wgmma<true>(part_of<WIDTH / 2>(sums, column / 2), left + 4 * i,
                  right.descriptor(column / PANEL_COLUMNS, i * DEPTH, 0), true);
  }
  close_product();
}

// Waits for the product that writes `sums`. Products end in order, and LATER ones were started after it.
template <int LATER, int N>
DEVICE void await_product(float (&sums)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
  pin(sums);
}
