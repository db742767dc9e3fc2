// Hopper's copy engine (TMA), and the barriers in shared memory that wait for it.
#pragma once
#include "numbers.cuh"

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// True in one thread of the warp, always the same. Unlike a test of the lane, it tells the compiler that only one runs.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred is; elect.sync _|is, 0xffffffff; selp.u32 %0, 1, 0, is; }" : "=r"(elected));
  return elected;
}

// Makes this thread's writes to shared memory visible to the copy engine.
DEVICE void publish_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A barrier in shared memory. A phase ends once all its arrivals, and all the bytes that they announced, have come.
struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // At the same barrier of that block of the cluster.
  DEVICE void arrive_in_block(u32 rank) {
    asm volatile(
        "{ .reg .b32 other; mapa.shared::cluster.u32 other, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [other]; }"
        ::"r"(shared_address(this)), "r"(rank) : "memory");
  }
  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Phases are told apart by parity alone. A fresh barrier counts as having ended an odd one.
  DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
        ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// Starts a copy of dense bytes from global to shared memory; `arrived` counts them.
DEVICE void start_load(void* to, const void* from, u32 bytes, Barrier& arrived) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&arrived)) : "memory");
}

// The same for bytes that are not needed again, so the L2 cache gives them up first.
DEVICE void start_last_load(void* to, const void* from, u32 bytes, Barrier& arrived) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&arrived)), "l"(policy) : "memory");
}

// Starts to bring dense bytes into the L2 cache. Nothing tells when they are there.
DEVICE void start_prefetch(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// The driver's description of a [B,H,S,D] tensor and of the box that one copy moves; `tensor_maps.py` makes it.
// Where a box overhangs the tensor, a load gives zeros and a store writes nothing.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct Corner {
  int batch, head, token, feature;
};

DEVICE void start_load(void* to, const TensorMap& from, Corner at, Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      ::"r"(shared_address(to)), "l"(&from), "r"(at.feature), "r"(at.token), "r"(at.head), "r"(at.batch),
      "r"(shared_address(&arrived)) : "memory");
}

// The same, to that place in each of the cluster's BLOCKS blocks. Each one's own barrier counts the bytes.
template <int BLOCKS>
DEVICE void start_multicast(void* to, const TensorMap& from, Corner at, Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
      ::"r"(shared_address(to)), "l"(&from), "r"(at.feature), "r"(at.token), "r"(at.head), "r"(at.batch),
      "r"(shared_address(&arrived)), "h"(static_cast<unsigned short>((1 << BLOCKS) - 1)) : "memory");
}

DEVICE void start_store(const TensorMap& to, Corner at, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5]; cp.async.bulk.commit_group;"
      ::"l"(&to), "r"(at.feature), "r"(at.token), "r"(at.head), "r"(at.batch), "r"(shared_address(from)) : "memory");
}

// Starts a copy of dense bytes from shared to global memory.
DEVICE void start_store(void* to, const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
               ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
}

// The same for floats, which the L2 cache adds to those that are there.
DEVICE void start_adding(void* to, const void* from, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; cp.async.bulk.commit_group;"
               ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
}

// Waits until the stores that this thread started have read their shared memory.
DEVICE void await_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// A counter in global memory, by which blocks take turns to have the copy engine write to one place.
struct Turn {
  u32 number;

  DEVICE void await(u32 own) const {
    u32 seen;
    do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(&number) : "memory");
    while (seen != own);
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }
  // Once the stores that this thread started have been written.
  DEVICE void pass_to(u32 next) {
    asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global; st.release.gpu.global.u32 [%0], %1;"
                 ::"l"(&number), "r"(next) : "memory");
  }
};
