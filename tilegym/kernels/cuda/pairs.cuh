// Arithmetic on two 16-bit Elements in a word, and the product that one warp makes of them on the tensor cores.
#pragma once
#include "numbers.cuh"

constexpr int FRACTION_BITS = Element::FRACTION_BITS, EXPONENT_BIAS = (1 << 14 - FRACTION_BITS) - 1;

__host__ DEVICE constexpr u32 power_of_2_pair(int power) { return (EXPONENT_BIAS + power << FRACTION_BITS) * 0x10001u; }

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }

DEVICE u32 twice(float x) {
  const float both[2] = {x, x};
  return Element::pack(both);
}

DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn." NAME_OF(ELEMENT) "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// `sums += left @ right.T`, for 16 rows on the left, 8 on the right and 16 terms. Four neighbouring lanes share row
// `lane / 4` of each, and the row 8 below it on the left; each gives two pairs of a row's terms. A lane gets the sums
// of its upper row with the right's rows `2 * (lane % 4)` and the next, and then those of its lower row.
DEVICE void mma(float (&sums)[4], const u32* upper, const u32* lower, const u32* right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." NAME_OF(ELEMENT) "." NAME_OF(ELEMENT) ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(right[0]), "r"(right[1]));
}

// Four matrices of 8 rows and 16 bytes, in shared memory. Each lane names a row, and gets word `lane % 4` of row
// `lane / 4` of every matrix.
DEVICE void load_matrices(u32* words, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row) : "memory");
}
