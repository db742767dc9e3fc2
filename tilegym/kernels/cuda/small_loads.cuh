// Copies from global to shared memory that each thread starts for itself. Unlike loads into registers, which a thread
// can only await all together, they are awaited in the order in which they were started.
#pragma once
#include "copies.cuh"

// Of 4 or 16 bytes. The L2 cache fetches their neighbours too, for which another warp or the next tile will ask.
template <int BYTES>
DEVICE void start_small_load_if(bool is_wanted, u32 to, const void* from) {
  if constexpr (BYTES == 16)
    asm volatile("{ .reg .pred is; setp.ne.u32 is, %2, 0; @is cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
                 ::"r"(to), "l"(from), "r"(u32{is_wanted}) : "memory");
  else
    asm volatile("{ .reg .pred is; setp.ne.u32 is, %2, 0; @is cp.async.ca.shared.global.L2::128B [%0], [%1], 4; }"
                 ::"r"(to), "l"(from), "r"(u32{is_wanted}) : "memory");
}

// The least that can be copied is a word, so this copies the one around an element. If words are not WHOLE, that could
// reach past the tensor's end, and the element is loaded at once into its place in the word.
template <bool WHOLE, class T>
DEVICE void start_word_load_if(bool is_wanted, u32& to, const T* element) {
  const u32 before = reinterpret_cast<u64>(element) % 4 / sizeof(T);
  if constexpr (WHOLE || sizeof(T) == 4)
    start_small_load_if<4>(is_wanted, shared_address(&to), reinterpret_cast<const void*>(reinterpret_cast<u64>(element) / 4 * 4));
  else if (is_wanted) to = u32{__ldg(element)} << 8 * sizeof(T) * before;
}

DEVICE void end_group_of_small_loads() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until all of this thread's groups have arrived, but the last LEFT.
template <int LEFT>
DEVICE void await_small_loads() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory");
}
