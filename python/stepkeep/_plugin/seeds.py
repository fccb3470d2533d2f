"""The seeds that a script gave the global generators."""

import importlib
import random


def torch_seed() -> int | None:
    """The script's seed for torch, or None. A seed that torch drew itself has 64 random bits."""
    seed: int = importlib.import_module("torch").initial_seed()
    return seed if seed < 2**32 else None


def seeds() -> dict[str, int]:
    """The seeds by library. The states of `random` and NumPy show theirs until the first draw."""
    found = {"random": _random_seed(), "numpy": _numpy_seed(), "torch": torch_seed()}
    return {name: seed for name, seed in found.items() if seed is not None}


def _numpy_seed() -> int | None:
    words = importlib.import_module("numpy.random").get_state(legacy=False)["state"].get("key")
    return int(words[0]) if words is not None and list(words) == _words(words[0]) else None


def _random_seed() -> int | None:
    """Undoes, for one word, the two rounds that mix a seed into a Mersenne Twister."""

    def mixed(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor

    words = random.getstate()[1]
    before, word = (((words[i] + i) ^ mixed(words[i - 1], 1566083941)) % 2**32 for i in (4, 5))
    seed = (word - (_words(19650218)[5] ^ mixed(before, 1664525))) % 2**32
    return seed if random.Random(seed).getstate()[1] == words else None


def _words(seed: int) -> list[int]:
    """The state that a Mersenne Twister has from one number, before any mixing."""
    state = importlib.import_module("numpy.random").RandomState(seed).get_state()
    return [int(word) for word in state[1]]
