// Which tiles of queries a block of the attention kernel takes, and in what order.
//
// KV heads are taken in sections whose keys and values fit the L2 cache. Under a causal mask a tile's work grows with
// its position, so a section is sorted by position, falling and rising in turn, and ends where the next one starts.
// Dealing such a sequence to the blocks back and forth gives all nearly the same work, with no atomic counter to reset.
#pragma once
#include "numbers.cuh"

#define IS_WIDE (FEATURES > 128)

constexpr int TILE = 128;                 // queries in a task
constexpr int STEP = IS_WIDE ? 80 : 128;  // keys

struct Problem {
  int batch, kv_heads, group, queries, keys;
  int shift;    // query i sees the keys up to i + shift
  int section;  // KV heads

  DEVICE int keys_seen_by(int query) const { return min(keys, query + shift + 1); }
};

struct alignas(16) Task {
  int batch, head, first_query;
  int steps;  // 0 once the block has no more to do
};

DEVICE Task task_in_round(const Problem& problem, u32 round) {
  const u32 group = problem.group, all_kv_heads = problem.batch * problem.kv_heads, section_heads = problem.section;
  const u32 per_kv_head = (problem.queries + TILE - 1) / TILE * group;
  const u32 number = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  if (number >= all_kv_heads * per_kv_head) return {};

  const u32 section = number / (section_heads * per_kv_head), last_section = (all_kv_heads - 1) / section_heads;
  const u32 first_kv_head = section * section_heads, kv_heads = min(section_heads, all_kv_heads - first_kv_head);
  u32 place = number - first_kv_head * per_kv_head;
  if ((last_section - section) % 2 == 0) place = kv_heads * per_kv_head - 1 - place;  // the shortest tasks come last

  // The heads that share a KV head are neighbours, so they read its tiles at about the same time.
  const u32 kv_head = first_kv_head + place / group % kv_heads;
  Task task;
  task.batch = kv_head / problem.kv_heads;
  task.head = kv_head % problem.kv_heads * group + place % group;
  task.first_query = place / group / kv_heads * TILE;
  const int last_query = min(task.first_query + TILE, problem.queries) - 1;
  task.steps = max((problem.keys_seen_by(last_query) + STEP - 1) / STEP, 1);  // queries that see no key need zeros
  return task;
}
