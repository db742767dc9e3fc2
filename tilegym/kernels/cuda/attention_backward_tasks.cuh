// The tasks of attention's backward pass, and their order. The launcher defines QUERIES, how many a step takes.
//
// A task is 128 keys of one KV head. Its steps are the tiles of queries that see them, from the last tile back, and for
// each tile all the query heads of the group. So the keys' gradients stay in registers throughout. Where that gives too
// few tasks for the GPU, the steps are dealt out to several shares, each a task.
//
// Tasks are numbered in bands of neighbouring keys. Those of a band and a head start at about the same time and take
// the same steps, so all but one find their queries in the L2 cache. Under a causal mask later keys have less work, and
// the bands narrow towards the end: the last tasks are the shortest, and fill the gaps.
#pragma once
#include "numbers.cuh"

constexpr int KEYS = 128;

struct Problem {
  int batch, kv_heads, group, queries, keys;
  int shift;  // query i sees the keys up to i + shift
  int shares;
  int band;  // the most tiles of keys in one

  DEVICE int query_tiles() const { return (queries + QUERIES - 1) / QUERIES; }
  DEVICE int key_tiles() const { return (keys + KEYS - 1) / KEYS; }
};

struct Step {
  int head, first_query;
  u32 tile;  // its number among those of all heads and the whole batch
};

struct Task {
  int batch, kv_head, share, key_tile;
  int steps;        // negative past the last task
  int clear_steps;  // the first so many need no mask

  DEVICE Step step(const Problem& problem, u32 index) const {
    const u32 place = share + index * problem.shares, group = problem.group;
    const int head = kv_head * group + place % group, tile = problem.query_tiles() - 1 - place / group;
    return {head, tile * QUERIES, (batch * problem.kv_heads * group + head) * problem.query_tiles() + tile};
  }

  // How many of its steps there are down to that tile of queries.
  DEVICE int steps_until(const Problem& problem, int tile) const {
    const u32 places = max(problem.query_tiles() - tile, 0) * problem.group;
    return (places + problem.shares - 1 - share) / problem.shares;
  }
};

DEVICE Task task_numbered(const Problem& problem, u32 number) {
  const u32 per_key_tile = problem.batch * problem.kv_heads * problem.shares, key_tiles = problem.key_tiles();
  if (number >= per_key_tile * key_tiles) return {0, 0, 0, 0, -1, 0};
  u32 first = 0, width = 0;  // of its band
  while (number >= (first + width) * per_key_tile) {
    first += width;
    width = max(min((key_tiles - first) / 2, problem.band), 1);
  }
  const u32 place = number - first * per_key_tile, kv_head = place / width / problem.shares;

  Task task;
  task.batch = kv_head / problem.kv_heads;
  task.kv_head = kv_head % problem.kv_heads;
  task.share = place / width % problem.shares;
  task.key_tile = first + place % width;
  // The first keys visit all queries, so even those that see no key get a gradient.
  const int first_key = task.key_tile * KEYS, first_to_see = first_key - problem.shift;
  task.steps = task.steps_until(problem, first_key ? max(first_to_see, 0) / QUERIES : 0);
  const int first_clear_tile = (max(first_to_see + KEYS - 1, 0) + QUERIES - 1) / QUERIES;
  task.clear_steps = first_key + KEYS <= problem.keys ? task.steps_until(problem, first_clear_tile) : 0;
  return task;
}
