"""The words that the demo model knows, and how a prompt is read. Imports nothing heavy."""

import difflib
import re

from sparse_dit.text.errors import InputError

# The order is the model's: a word's position in WORDS is its embedding, so a change here needs new weights.
VOCABULARY = {
    "colour": ("red", "yellow", "green", "blue", "purple", "white"),
    "shape": ("ball", "square", "triangle", "star", "ring"),
    "motion": ("right", "left", "up", "down", "circling", "bouncing"),
    "background": ("grass", "water", "sand", "clouds", "bricks"),
}
WORDS = tuple(word for words in VOCABULARY.values() for word in words)
DEFAULT_PROMPT = "a yellow star circling over water"

_FILLER = frozenset(
    {"a", "an", "the", "and", "is", "to", "on", "in", "over", "across", "above", "through", "against", "of"}
    | {"moving", "moves", "going", "rolling", "sliding", "flying", "floating", "drifting", "background"}
)
_SYNONYMS = {
    "rising": "up",
    "upwards": "up",
    "falling": "down",
    "downwards": "down",
    "circles": "circling",
    "bounces": "bouncing",
    "sea": "water",
    "sky": "clouds",
    "brick": "bricks",
}
_SLOT_OF = {word: slot for slot, words in VOCABULARY.items() for word in words}


def read_prompt(prompt: str) -> dict[str, str]:
    """The word that `prompt` gives for each slot that it mentions. Raises ValueError on any other word."""
    chosen: dict[str, str] = {}
    for typed in re.findall(r"\w+", prompt.lower()):
        if typed in _FILLER:
            continue
        word = _SYNONYMS.get(typed, typed)
        if word not in _SLOT_OF:
            close = difflib.get_close_matches(word, WORDS, n=1, cutoff=0.75)
            hint = f" (did you mean {close[0]!r}?)" if close else ""
            raise InputError(f"the demo model does not know the word {typed!r}{hint}. {_describe()}")
        slot = _SLOT_OF[word]
        if chosen.setdefault(slot, word) != word:
            raise InputError(f"the demo model takes one {slot}, but got {chosen[slot]!r} and {word!r}. {_describe()}")
    return chosen


def complete_prompt(prompt: str) -> dict[str, str]:
    """One word for every slot, in the vocabulary's order; those left out come from the default prompt."""
    chosen = read_prompt(prompt)
    if not chosen:
        raise InputError(f"the prompt {prompt!r} names nothing that the demo model can draw. {_describe()}")
    return {**read_prompt(DEFAULT_PROMPT), **chosen}


def _describe() -> str:
    slots = "; ".join(f"{slot}: {', '.join(words)}" for slot, words in VOCABULARY.items())
    return f"Its words are {slots}. For example: {DEFAULT_PROMPT!r}"
