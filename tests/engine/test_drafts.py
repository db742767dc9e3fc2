"""The lookup against a plain loop, and the pace against drafts of a known quality."""

import random

import pytest
import torch

from tilegym.engine.drafts.lookup import Lookup
from tilegym.engine.drafts.pace import Pace, widths_up_to
from tilegym.engine.drafts.tape import Tape


def looked_up(text, compared, count):
    def rank(place):
        return [
            place >= back and text[place - back] == text[-1 - back] for back in range(min(compared, len(text)))
        ], place

    best, longer = max(range(len(text) - 1), key=rank), text[:]
    for place in range(count):
        longer.append(longer[best + 1 + place])
    return longer[len(text) :]


@pytest.mark.parametrize("compared", [1, 2, 8])
def test_a_lookup_goes_on_from_the_latest_of_the_longest_matches(compared):
    draw = random.Random(compared)
    texts = [[draw.randrange(4) for _ in range(40)] for _ in range(50)]
    tape, lengths = Tape(torch.tensor(texts, device="cpu")), [draw.randint(9, 40) for _ in texts]
    tape.lengths = torch.tensor(lengths, device="cpu")[:, None]
    tape.make_room(7)
    assert Lookup(compared, tape.tokens.device).draft(tape, 7, None) == 7
    assert tape.read(0, 7).tolist() == [looked_up(x[:n], compared, 7) for x, n in zip(texts, lengths, strict=True)]


def speed_up(chance, guess_cost, guesses_for_free):
    draw, costs = (
        random.Random(0),
        {width: 1 + 0.1 * (width > 1) + guess_cost * (width - 1) for width in widths_up_to(21)},
    )
    pace, tokens, time = Pace(costs), 0, 0.0
    while tokens < 1000:
        width = pace.next_width()
        guesses = max(width - 1, guesses_for_free)
        right = next((place for place in range(guesses) if draw.random() >= chance), guesses)
        pace.learn(guesses, [right])
        tokens, time = tokens + min(right + 1, width), time + costs[width]
    return tokens / time


@pytest.mark.parametrize(
    ("chance", "guess_cost", "guesses_for_free", "least"),
    [(0, 0.005, 1, 0.99), (0.9, 0.005, 1, 6), (0, 0.15, 0, 0.98), (0.3, 0.15, 0, 0.98), (0.75, 0.15, 0, 1.6)],
)
def test_the_pace_gains_from_good_drafts_and_loses_little_to_bad_ones(chance, guess_cost, guesses_for_free, least):
    assert speed_up(chance, guess_cost, guesses_for_free) > least
