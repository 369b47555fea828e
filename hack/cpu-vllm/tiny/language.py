"""The language that the tiny models speak, made so that acceptance is known, also at temperature 0.

A word is a stem and an ending, such as `f12a`. The stems of a dialect form a ring, and the likeliest next stem is the
next on the ring. The next ending is the parity of the stem before the last, so a wrong KV cache changes the answer.
Answers never end by themselves.
"""

import itertools

import torch

STEMS, ENDINGS = 64, "ab"
DIALECTS = {"familiar": "f", "unfamiliar": "u"}
WORDS = [f"{letter}{stem}{ending}" for letter in DIALECTS.values() for stem in range(STEMS) for ending in ENDINGS]
UNKNOWN, END = "<unk>", "</s>"
VOCABULARY = [*WORDS, UNKNOWN, END]
CHANCES = {1: 0.9, 23: 0.07, 41: 0.03}
"""By how far along the ring the next stem is."""

RUNS = {"familiar": [2, 2, 8, 3, 9, 5, 2, 2, 1, 1, 10, 4, 7, 1, 3, 3, 1], "unfamiliar": [1, 1, 1, 1, 1, 1, 2] * 8}
"""Each ring is cut into runs of stems, and the drafter is taught a wrong successor for the last stem of each run.

The familiar runs were drawn at random until they behaved like independent guesses: at length 3 and temperature 0
their acceptance is 0.75, 0.54 and 0.38, which predicts the tokens per step of lengths 1 and 2 within about 1%.
"""
WRONG_TURN = 11


def next_word_chances(texts):
    """For each position of each text, the chance of every word to follow. Unknown words count as familiar ones."""
    stems = texts % len(WORDS) // len(ENDINGS)
    endings = torch.cat([stems[:, :1], stems[:, :-1]], 1) % len(ENDINGS)
    chances = torch.zeros(*texts.shape, len(VOCABULARY))
    for distance, chance in CHANCES.items():
        chances.scatter_(2, (_along(stems, distance) * len(ENDINGS) + endings)[..., None], chance)
    return chances


def drafters_guesses(texts):
    """For each position of each text, the word that the drafter is taught to expect next."""
    stems = texts % len(WORDS) // len(ENDINGS)
    run_ends = torch.tensor(list(itertools.accumulate(itertools.chain(*RUNS.values())))) - 1
    wrong = _along(stems, WRONG_TURN) * len(ENDINGS)
    return torch.where(torch.isin(stems, run_ends), wrong, next_word_chances(texts).argmax(-1))


def random_words(count, length):
    return torch.randint(len(VOCABULARY), (count, length))


def random_texts(count, length):
    """Texts of the language, each of which begins with two random words."""
    distances = torch.tensor(list(CHANCES))
    moves = distances[torch.multinomial(torch.tensor(list(CHANCES.values())), count * length, replacement=True)]
    stems = _along(torch.randint(STEMS * len(DIALECTS), (count, 1)), moves.view(count, length).cumsum(1))
    endings = torch.cat([torch.randint(len(ENDINGS), (count, 2)), stems[:, :-2] % len(ENDINGS)], 1)
    return stems * len(ENDINGS) + endings


def prompts(dialect):
    """One of 4 to 11 words for every other stem of the ring."""
    letter = DIALECTS[dialect]
    spans = (range(first, first + 4 + number % 8) for number, first in enumerate(range(0, STEMS, 2)))
    return [" ".join(f"{letter}{stem % STEMS}{ENDINGS[stem % len(ENDINGS)]}" for stem in span) for span in spans]


def _along(stems, distance):
    return stems - stems % STEMS + (stems + distance) % STEMS
