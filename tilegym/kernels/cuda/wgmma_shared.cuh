// `wgmma` with both operands in shared memory, and moving sums that are the transpose of the wanted result.
#pragma once
#include "wgmma.cuh"

#define SIXTY_FOUR(x, i) SIXTEEN(x, i), SIXTEEN(x, i + 16), SIXTEEN(x, i + 32), SIXTEEN(x, i + 48)
#define THIRD_32                                                                     \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define FOURTH_32                                                                                \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// One instruction, for so many rows of `right`. It sums along those, and down the rows of `left` or else along them.
#define DEFINE_SHARED_WGMMA(COLUMNS, SUMS, FACTORS, ADDS, DOWN, ...)                               \
  template <bool DOWN_LEFT>                                                                        \
  DEVICE void wgmma_from_shared(float (&sums)[COLUMNS / 2], u64 left, u64 right, bool accumulates) { \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " ADDS ", 0; " WGMMA("m64n" #COLUMNS "k16") \
                 " {" SUMS "}, " FACTORS ", adds, 1, 1, " DOWN ", 0; }"                            \
                 : __VA_ARGS__                                                                     \
                 : "l"(left), "l"(right), "r"(int{accumulates}), "n"(int{DOWN_LEFT}));             \
  }

DEFINE_SHARED_WGMMA(128, FIRST_32 ", " NEXT_32, "%64, %65", "%66", "%67", SIXTY_FOUR(sums, 0))
DEFINE_SHARED_WGMMA(192, FIRST_32 ", " NEXT_32 ", " THIRD_32, "%96, %97", "%98", "%99", SIXTY_FOUR(sums, 0),
                    SIXTEEN(sums, 64), SIXTEEN(sums, 80))
DEFINE_SHARED_WGMMA(256, FIRST_32 ", " NEXT_32 ", " THIRD_32 ", " FOURTH_32, "%128, %129", "%130", "%131",
                    SIXTY_FOUR(sums, 0), SIXTY_FOUR(sums, 64))

// A warp's 16 rows of sums are 16 columns of a tile that holds their transpose. This is the address that a lane names
// to move 16 of that tile's rows.
template <int ROWS>
DEVICE u32 transposed_address(const SharedTile<ROWS, PANEL_COLUMNS>& tile, int first_row) {
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  return tile.address(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2) + first_row * sizeof(tile.chunks[0][0]);
}

DEVICE void read_transposed(u32 address, u32 (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
}

DEVICE void write_transposed(u32 address, const u32 (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};"
               ::"r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(address) : "memory");
}

// `__syncthreads` for one warpgroup.
DEVICE void sync_warpgroup() { asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory"); }
