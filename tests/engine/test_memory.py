"""Pages and slots, against plain lists of tokens, under seeded random use."""

import random

import pytest
import torch

from tilegym.engine.memory import Memory, Store
from tilegym.engine.pages import PAGE
from tilegym.engine.pool import Block, PoolFull

FULL, SLIDING, STATE = (0, "kv"), (1, "kv"), (2, "conv")
WINDOW = 21

pytestmark = pytest.mark.usefixtures("small_pools")


def new_memory(is_recurrent):
    page = Block((PAGE,), torch.float64)
    stores = [
        Store(FULL, page, True),
        Store(SLIDING, page, True, WINDOW),
        Store(STATE, Block((), torch.float64), False),
    ]
    return Memory(stores[: 2 + is_recurrent], torch.device("cpu"))


def write(memory, sequence, tokens):
    """As a step would. The recurrent state is the sum of the tokens."""
    memory.prepare()
    for key, pages in zip((FULL, SLIDING), sequence.pages, strict=True):
        slots = pages.slots(sequence.length, sequence.length + len(tokens))
        memory.tensor(key).view(-1)[slots] = torch.tensor(tokens, dtype=torch.float64)
    for slot in sequence.slots:
        states = memory.tensor(STATE)
        before = states[slot.source].item() if slot.source >= 0 else 0
        for count, target in enumerate(slot.trail, 1) if slot.trail else [(len(tokens), slot.target)]:
            states[target] = before + sum(tokens[:count])


def assert_holds(memory, sequence, tokens):
    assert sequence.length == len(tokens)
    for key, pages, first in zip((FULL, SLIDING), sequence.pages, (0, max(len(tokens) - WINDOW, 0)), strict=True):
        assert memory.tensor(key).view(-1)[pages.slots(first, len(tokens))].tolist() == tokens[first:]
    for slot in sequence.slots if tokens else ():
        assert memory.tensor(STATE)[slot.source] == sum(tokens)


@pytest.mark.parametrize("is_recurrent", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_each_sequence_keeps_its_own_tokens(seed, is_recurrent):
    draw, memory, texts, refusals = random.Random(seed), new_memory(is_recurrent), {}, 0
    for pool in memory.pools:
        pool.limit = 14
    for _ in range(400):
        sequence = draw.choice(list(texts)) if texts else None
        action = draw.choice(["new", "fork", "release", "release", *["step"] * 6]) if texts else "new"
        if action == "new":
            texts[memory.new_sequence()] = []
        elif action == "fork":
            texts[sequence.fork()] = texts[sequence][:]
        elif action == "release":
            sequence.release()
            del texts[sequence]
        else:
            tokens = [draw.randrange(1000) for _ in range(draw.choice([1, 1, 5, 16, 70]))]
            ending = draw.choice(["commit", "commit", "rollback", "accept"])
            try:
                if ending == "accept":
                    sequence.reserve_draft(len(tokens))
                else:
                    sequence.reserve(len(tokens), is_undoable=ending == "rollback")
            except PoolFull:
                refusals += 1
                continue
            write(memory, sequence, tokens)
            if ending == "commit":
                sequence.commit()
                texts[sequence] += tokens
            elif ending == "accept":
                sequence.accept(kept := draw.randint(0, len(tokens)))
                texts[sequence] += tokens[:kept]
            sequence.rollback()
        memory.prepare()
        for each, text in texts.items():
            assert_holds(memory, each, text)
    assert refusals
    for sequence in texts:
        sequence.release()
    assert [pool.used for pool in memory.pools] == [0] * len(memory.pools)


def test_a_sliding_layer_holds_only_its_window():
    memory = new_memory(False)
    sequence = memory.new_sequence()
    for _ in range(200):
        sequence.reserve(1)
        sequence.commit()
    assert [pool.used for pool in memory.pools] == [13, 2]


def test_accepting_leaves_the_rest_of_the_room_where_it_is():
    sequence = new_memory(True).new_sequence()
    sequence.reserve_draft(40)
    places, trail = sequence.pages[0].slots(3, 40), sequence.slots[0].trail[:]
    sequence.accept(3)
    assert sequence.pages[0].slots(3, 40) == places
    assert [sequence.slots[0].source, *sequence.slots[0].trail] == trail[2:]
    with pytest.raises(ValueError, match="cannot accept 38 of 37"):
        sequence.accept(38)
