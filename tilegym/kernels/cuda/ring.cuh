// A ring of buffers in shared memory, which one thread has the copy engine fill ahead of those that read them.
#pragma once
#include "copies.cuh"

template <int STAGES>
struct Ring {
  Barrier filled[STAGES], emptied[STAGES];

  DEVICE void init(int readers, int writers = 1) {
    for (int stage = 0; stage < STAGES; ++stage) {
      filled[stage].init(writers);
      emptied[stage].init(readers);
    }
  }
};

// One thread's place in a ring.
template <int STAGES>
struct Cursor {
  Ring<STAGES>& ring;
  u32 stage = 0, lap = 0;  // of the lap, only the parity

  DEVICE Barrier& filled() const { return ring.filled[stage]; }
  DEVICE void await_filled() const { ring.filled[stage].wait(lap); }
  DEVICE void await_emptied() const { ring.emptied[stage].wait(lap ^ 1); }  // at once on the first lap

  DEVICE void advance() {
    if (STAGES == 1 || ++stage == STAGES) {
      stage = 0;
      lap ^= 1;
    }
  }

  // For a ring whose writers are warps.
  DEVICE void fill_for_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) ring.filled[stage].arrive();
    advance();
  }

  // For a ring whose readers are threads, and for one whose readers are warps.
  DEVICE void release() {
    ring.emptied[stage].arrive();
    advance();
  }
  DEVICE void release_for_warp() {
    __syncwarp();  // one lane speaks for the reads of all
    if (threadIdx.x % 32 == 0) ring.emptied[stage].arrive();
    advance();
  }
};
