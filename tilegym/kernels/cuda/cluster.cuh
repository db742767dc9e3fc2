// A cluster: blocks that run at the same time on neighbouring multiprocessors, and reach each other's shared memory.
// The launcher defines CLUSTER, how many there are.
#pragma once
#include "numbers.cuh"

DEVICE int cluster_rank() { return blockIdx.x % CLUSTER; }
DEVICE int cluster_index() { return blockIdx.x / CLUSTER; }

// The same variable in the shared memory of another block of the cluster.
template <class T>
DEVICE T* in_block(int rank, T* own) {
  T* other;
  asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(own), "r"(rank));
  return other;
}

// A barrier over the cluster, in two halves. Only `cluster_arrive` publishes this thread's earlier writes.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
