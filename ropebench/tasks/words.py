"""Random keys and values for the RULER-style tasks. Each function is an endless stream that does not repeat itself."""

import string
import uuid
from collections.abc import Callable, Iterator
from itertools import count

import numpy as np

ADJECTIVES = """
    able ancient angry bare bitter black blue bold brave brief bright brisk broad broken brown busy calm careful
    cheap clean clear clever cloudy cold cool costly crisp curly curious damp dark deep distant dry dull dusty eager
    early easy empty faint fair famous fancy fast fierce fine firm flat fond formal fresh friendly frozen funny
    gentle giant glad golden grand green grey happy hard heavy hidden hollow honest huge humble hungry icy jolly
    keen kind large late lazy little lively lonely loose loud lucky merry mild modern muddy narrow neat noble noisy
    odd pale patient pink plain polite proud purple quick quiet rapid rare red rich ripe rough round royal rusty
    sandy sharp shiny shy silent silver simple sleepy slow smooth soft sour steep sweet tall tidy tiny warm
""".split()  # noqa: SIM905
NOUNS = """
    anchor apple arrow badger banner barrel basket beach bell bench bicycle blanket boat bottle branch bridge bucket
    button cabin camel candle canyon carpet castle cattle chair cherry chimney clock coast comet cottage crown
    curtain desert doctor dolphin donkey dragon drum eagle engine falcon farmer feather fence finger flower forest
    fountain fox garden glove goat guitar hammer harbor helmet horse island jacket jungle kettle kitten ladder lake
    lamp lantern lemon letter lion magnet meadow mirror monkey mountain napkin ocean onion orchard otter owl palace
    panda parrot pebble pencil pepper piano pillow pilot planet pocket pony puzzle rabbit ribbon river robot rocket
    saddle sailor salmon shadow sheep shovel spider spoon statue stone table teapot temple tiger tower tractor
    trumpet tunnel turtle valley village violin wagon walnut whale window wizard zebra
""".split()  # noqa: SIM905


def words(rng: np.random.Generator) -> Iterator[str]:
    """Such as `brave-otter`. Once all of those are used, they take more adjectives."""
    for adjectives in count(1):
        shape = [len(ADJECTIVES)] * adjectives + [len(NOUNS)]
        for index in rng.permutation(np.prod(shape)):
            *first, last = np.unravel_index(index, shape)
            yield "-".join([*(ADJECTIVES[each] for each in first), NOUNS[last]])


def numbers(rng: np.random.Generator, digits: int = 7) -> Iterator[str]:
    return _distinct(lambda: str(rng.integers(10 ** (digits - 1), 10**digits)))


def uuids(rng: np.random.Generator) -> Iterator[str]:
    return _distinct(lambda: str(uuid.UUID(bytes=rng.bytes(16), version=4)))


def letters(rng: np.random.Generator, size: int) -> Iterator[str]:
    return _distinct(lambda: "".join(rng.choice(list(string.ascii_lowercase), size)))


def _distinct(draw: Callable[[], str]) -> Iterator[str]:
    seen: set[str] = set()
    while True:
        if (drawn := draw()) not in seen:
            seen.add(drawn)
            yield drawn
