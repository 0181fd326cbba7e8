"""RULER-style tasks (Hsieh et al. 2024), in our own words: needles, variable tracking, and two kinds of counting."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any, Literal

import numpy as np

from ropebench.data.samples import Sample
from ropebench.errors import choose
from ropebench.tasks import haystacks
from ropebench.tasks.questions import Puzzle, Question, QuestionTask, check_question_count
from ropebench.tasks.words import letters, numbers, uuids, words

Stream = Callable[[np.random.Generator], Iterator[str]]


@dataclass(frozen=True)
class NeedleKind:
    haystack: Literal["noise", "prose", "needles"]
    about: str
    key: Stream = words
    value: Stream = numbers
    keys: int = 1
    values_each: int = 1
    asked_together: bool = False


NEEDLES = {
    "single-1": NeedleKind("noise", "one number hidden in a repeated line"),
    "single-2": NeedleKind("prose", "one number hidden in the corpus"),
    "single-3": NeedleKind("prose", "one UUID hidden in the corpus", value=uuids),
    "multikey-1": NeedleKind("prose", "one of four numbers hidden in the corpus", keys=4),
    "multikey-2": NeedleKind("needles", "one number in an input of nothing but keys and numbers"),
    "multikey-3": NeedleKind("needles", "one UUID in an input of nothing but UUIDs", key=uuids, value=uuids),
    "multivalue": NeedleKind("prose", "the four numbers of one key, hidden in the corpus", values_each=4),
    "multiquery": NeedleKind("prose", "the numbers of four keys, hidden in the corpus", keys=4, asked_together=True),
}
ASKS_FOR = {name: kind.about for name, kind in NEEDLES.items()} | {
    "variable-tracking": "the five variables of a chain of assignments",
    "common-words": "the ten most common words of a list",
    "frequent-words": "the three most frequent words of a text",
}
PLAIN_SET = "multikey-1+multikey-2+variable-tracking"

CHAIN_NAMES, NAME_LETTERS, VARIABLE_DIGITS = 5, 5, 5
COMMON_WORDS = 10
# How often a common word and any other appear: from LONG_LIST tokens on, and below that.
LONG_LIST, LONG_REPEATS, SHORT_REPEATS = 4096, (30, 3), (6, 1)
ZIPF_EXPONENT, ZIPF_WORDS, WORD_LETTERS = 2, 512, 6
# From this count of the first rank on, the fourth and the fifth have different counts.
MIN_TOP_COUNT = 50


@dataclass(frozen=True, eq=False, kw_only=True)
class Ruler(QuestionTask):
    tasks: str = PLAIN_SET
    """Names joined by +. Each has its own haystack, so each becomes a task of its own."""
    questions: int = 32
    """On one haystack, where every line is a needle."""

    @classmethod
    def variants(cls, options: dict[str, Any]) -> dict[str, dict[str, Any]]:
        check_question_count(options)
        listed = options.get("tasks", PLAIN_SET).replace("_", "-").split("+")
        chosen = {choose("task of ruler", name, [*ASKS_FOR, "all"]) for name in listed}
        found: dict[str, dict[str, Any]] = {}
        for name in (name for name in ASKS_FOR if chosen & {name, "all"}):
            own = options | {"tasks": name}
            if name not in NEEDLES or NEEDLES[name].haystack != "needles":
                own.pop("questions", None)
            found |= super().variants(own)
        return found

    @property
    def about(self) -> str:
        return f"the share of right answers when the model is asked for {ASKS_FOR[self.tasks]}"

    @property
    def reads_corpus(self) -> bool:
        return self.tasks in NEEDLES and NEEDLES[self.tasks].haystack == "prose"

    def puzzle(self, sample: Sample, length: int) -> Puzzle:
        if self.tasks == "variable-tracking":
            return self._variable_tracking(sample)
        if self.tasks == "frequent-words":
            return self._frequent_words(sample)
        if self.tasks == "common-words":
            long = self._common_words(sample, *LONG_REPEATS)
            fits = length >= max(LONG_LIST, self.length_needed(long))
            return long if fits else self._common_words(sample, *SHORT_REPEATS)
        kind = NEEDLES[self.tasks]
        keys = self.questions if kind.haystack == "needles" else kind.keys
        puzzle = self._needles(sample, kind, keys)
        while kind.haystack == "needles" and keys > 1 and self.length_needed(puzzle) > length:
            keys //= 2
            puzzle = self._needles(sample, kind, keys)
        return puzzle

    def _needles(self, sample: Sample, kind: NeedleKind, count: int) -> Puzzle:
        key_rng, value_rng, depth_rng = self.generator(sample).spawn(3)
        keys, values = kind.key(key_rng), kind.value(value_rng)
        noun = "code" if kind.value is uuids else "number"

        def needle(key: str, value: str) -> list[int]:
            sentence = f"The secret {noun} for {key} is {value}."
            return self.encode(f" {sentence}" if kind.haystack == "prose" else f"{sentence}\n")

        facts = {key: list(islice(values, kind.values_each)) for key in islice(keys, count)}
        needles = [needle(key, value) for key, its in facts.items() for value in its]
        depths, smallest = haystacks.spread_depths(depth_rng, len(needles)), sum(map(len, needles))

        def haystack(size: int) -> list[int]:
            if kind.haystack == "needles":
                filler = haystacks.lines(self.model, map(needle, keys, values), size - smallest)
            elif kind.haystack == "prose":
                filler = haystacks.prose(self.model, sample, size - smallest)
            else:
                filler = haystacks.noise(self.model, size - smallest)
            return filler.hiding(needles, depths)

        if kind.asked_together:
            asked = [list(facts)[index] for index in depth_rng.permutation(count)]
            facts = {f"{', '.join(asked[:-1])} and {asked[-1]}": [facts[key][0] for key in asked]}
        questions = [
            Question(f"What is the secret {noun} for {key}?", f"The secret {noun} for {key} is", expected)
            if len(expected) == 1
            else Question(f"What are all the secret {noun}s for {key}?", f"The secret {noun}s for {key} are", expected)
            for key, expected in facts.items()
        ]
        instruction = f"Secret {noun}s are stated in the text below. Remember them, as you will be asked for them.\n\n"
        return Puzzle(instruction, haystack, smallest, questions)

    def _variable_tracking(self, sample: Sample) -> Puzzle:
        rng = self.generator(sample)
        names, values = map(str.upper, letters(rng, NAME_LETTERS)), numbers(rng, VARIABLE_DIGITS)

        def draw_chain() -> tuple[list[str], Question]:
            value, linked = next(values), list(islice(names, CHAIN_NAMES))
            question = Question(f"Which variables equal {value}?", f"The five variables equal to {value} are", linked)
            return [f"Let {name} = {source}.\n" for source, name in pairwise([value, *linked])], question

        (example_lines, example), (hidden_lines, question) = draw_chain(), draw_chain()
        request = "Follow the assignments in the text below.\n\n"
        solved = f"\nQuestion: {example.text}\n{example.answer_opening} {', '.join(example.expected)}.\n\n"
        instruction = request + haystacks.NOISE.join(example_lines) + solved + request
        needles, depths = list(map(self.encode, hidden_lines)), haystacks.spread_depths(rng, CHAIN_NAMES)
        smallest = sum(map(len, needles))

        def haystack(size: int) -> list[int]:
            return haystacks.noise(self.model, size - smallest).hiding(needles, depths)

        return Puzzle(instruction, haystack, smallest, [question])

    def _common_words(self, sample: Sample, common_repeats: int, other_repeats: int) -> Puzzle:
        word_rng, order_rng = self.generator(sample).spawn(2)
        stream = words(word_rng)
        common = list(islice(stream, COMMON_WORDS))
        entries = [self.encode(f" {word}\n") for word in common] * common_repeats
        labels = [self.encode(f"{number}.") for number in range(1, len(entries) + 1)]
        smallest = sum(map(len, entries + labels))

        def haystack(size: int) -> list[int]:
            all_entries, all_labels, missing = list(entries), list(labels), size - smallest
            for word in stream:
                more_entries = [self.encode(f" {word}\n")] * other_repeats
                more_labels = [self.encode(f"{len(all_labels) + 1 + each}.") for each in range(other_repeats)]
                if (added := sum(map(len, more_entries + more_labels))) > missing:
                    break
                all_entries += more_entries
                all_labels += more_labels
                missing -= added
            order_rng.shuffle(all_entries)
            numbered = (label + entry for label, entry in zip(all_labels, all_entries, strict=True))
            return haystacks.padding(self.model, missing) + list(chain.from_iterable(numbered))

        question = Question("Which ten words appear most often in the list?", "The ten most common words are", common)
        instruction = "In the numbered list below, a few words appear more often than the rest. Remember those.\n\n"
        return Puzzle(instruction, haystack, smallest, [question])

    def _frequent_words(self, sample: Sample) -> Puzzle:
        rng = self.generator(sample)
        ranked = ["...", *islice(letters(rng, WORD_LETTERS), ZIPF_WORDS - 1)]
        spelt = [self.encode(f" {word}") for word in ranked]
        sizes, shares = np.array(list(map(len, spelt))), np.arange(1.0, ZIPF_WORDS + 1) ** -ZIPF_EXPONENT

        def haystack(size: int) -> list[int]:
            counts = (size / (sizes @ shares) * shares).astype(int)
            counts[0] += (size - counts @ sizes) // sizes[0]
            order = rng.permutation(np.repeat(np.arange(ZIPF_WORDS), counts))
            tokens = [token for rank in order for token in spelt[rank]]
            return haystacks.padding(self.model, size - len(tokens)) + tokens

        text = "Which three made-up words appear most often in the text?"
        question = Question(text, "The three most frequent words are", ranked[1:4])
        instruction = "The text below is written in made-up words. Ignore the dots, and count the words.\n\n"
        return Puzzle(instruction, haystack, math.ceil(MIN_TOP_COUNT * (sizes @ shares)), [question])
