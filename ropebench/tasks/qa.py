"""The user's own questions. Each one's passage is hidden among the corpus, or among the other passages."""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ropebench.data.records import find_field
from ropebench.data.samples import Sample
from ropebench.data.sources import read_records
from ropebench.errors import UsageError, choose
from ropebench.files import digest
from ropebench.tasks import haystacks
from ropebench.tasks.questions import Puzzle, Question, QuestionTask, check_question_count
from ropebench.terminal import log

MAX_CHARACTERS = 1 << 28
ANSWER_TOKENS = 32
# Passages share a haystack up to these many tokens, or half of the trained length, so that they fit short inputs too.
SHARED_TOKENS = 1024
INSTRUCTION = "Read the text below. Then answer a question about it, in a few words.\n\n"

# For each passage, its questions; and for each of those, the answers that count as right.
Passages = dict[str, dict[str, list[str]]]
# The passages of one haystack, in order, with the questions to ask.
Hand = list[tuple[str, list[str]]]


@dataclass(frozen=True, eq=False, kw_only=True)
class QA(QuestionTask):
    file: str
    encoding: str | None = None
    haystack: str = "corpus"
    questions: int = 16
    """The most that one haystack serves."""
    passages: Passages = field(default_factory=dict, repr=False)

    @classmethod
    def variants(cls, options: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """The name holds a hash of the questions, so that results never outlive an edit to the file."""
        check_question_count(options)
        haystack = choose("haystack of qa", options.get("haystack", cls.haystack), ("corpus", "passages"))
        options = options | {"haystack": haystack}
        passages = read_passages(options["file"], options.get("encoding"))
        (spelling,) = super().variants(options | {"file": Path(options["file"]).name, "encoding": None})
        content = [[passage, list(asked.items())] for passage, asked in passages.items()]
        return {f"{spelling} #{digest(content)[:6]}": options | {"passages": passages}}

    @property
    def about(self) -> str:
        return f"the share of the questions from {Path(self.file).name} that the model answers rightly"

    @property
    def reads_corpus(self) -> bool:
        return self.haystack == "corpus"

    def _tokens(self, passage: str) -> list[int]:
        return self.encode(f"\n\n{passage}\n\n" if self.reads_corpus else f"{passage}\n\n")

    def _deal(self) -> Iterator[Hand]:
        """Every question once, in an order that only the seed decides."""
        room, texts = min(SHARED_TOKENS, self.model.geometry.trained_length // 2), list(self.passages)
        hand, asked, size = Hand(), 0, 0
        for index in np.random.default_rng(self.seed).permutation(len(texts)):
            passage, questions = texts[index], list(self.passages[texts[index]])
            tokens = len(self._tokens(passage))
            for start in range(0, len(questions), self.questions):
                some = questions[start : start + self.questions]
                if hand and (asked + len(some) > self.questions or size + tokens > room):
                    yield hand
                    hand, asked, size = [], 0, 0
                hand.append((passage, some))
                asked, size = asked + len(some), size + tokens
        yield hand

    @cached_property
    def _dealt(self) -> tuple[list[Hand], Iterator[Hand]]:
        """A large file is tokenized only as far as the samples reach."""
        return [], self._deal()

    def _hand(self, index: int) -> Hand:
        hands, dealer = self._dealt
        while len(hands) <= index and (hand := next(dealer, None)):
            hands.append(hand)
        return hands[index % len(hands)]

    def minimum_length(self, sample: Sample) -> int:
        """Also that of the longest passage, so that it cannot end a sweep in a later round."""
        longest = max(self.passages, key=len)
        alone = self._puzzle([(longest, list(self.passages[longest])[: self.questions])], sample, 0)
        return max(super().minimum_length(sample), self.length_needed(alone))

    def puzzle(self, sample: Sample, length: int) -> Puzzle:
        return self._puzzle(self._hand(sample.index), sample, length)

    def _puzzle(self, hand: Hand, sample: Sample, length: int) -> Puzzle:
        rng = self.generator(sample)
        hand = [hand[index] for index in rng.permutation(len(hand))]
        needles, depths = [self._tokens(passage) for passage, _ in hand], haystacks.spread_depths(rng, len(hand))
        smallest = sum(map(len, needles))

        def haystack(size: int) -> list[int]:
            if self.reads_corpus:
                return haystacks.prose(self.model, sample, size - smallest).hiding(needles, depths)
            others = self._others(rng, {passage for passage, _ in hand}, length)
            return haystacks.lines(self.model, others, size - smallest).hiding(needles, depths)

        questions = [
            Question(text, "Answer:", self.passages[passage][text], any_one=True, new_tokens=ANSWER_TOKENS)
            for passage, texts in hand
            for text in texts
        ]
        return Puzzle(INSTRUCTION, haystack, smallest, questions)

    def _others(self, rng: np.random.Generator, hidden: set[str], length: int) -> Iterator[list[int]]:
        texts = [text for text in self.passages if text not in hidden]
        yield from (self._tokens(texts[index]) for index in rng.permutation(len(texts)))
        raise UsageError(
            f"The passages of {self.file} do not fill {length:,} tokens. Add more, or use haystack=corpus."
        )


def read_passages(source: str, encoding: str | None) -> Passages:
    passages: Passages = {}
    characters = unanswerable = 0
    for where, record in _records(source, encoding):
        question, passage = (_text(_value(record, where, name), where, name) for name in ("question", "context"))
        if not (answers := _answers(_value(record, where, "answers", "answer"), where)):
            unanswerable += 1
            continue
        characters += len(question) + sum(map(len, answers)) + (0 if passage in passages else len(passage))
        if characters > MAX_CHARACTERS:
            raise UsageError(f"{source} has more than {MAX_CHARACTERS:,} characters of questions. Give a part of it.")
        asked = passages.setdefault(passage, {})
        asked[question] = list(dict.fromkeys([*asked.get(question, ()), *answers]))
    if not passages:
        raise UsageError(f"{source} holds no question with an answer.")
    if unanswerable:
        log(f"Left out: {unanswerable:,} questions of {source}, whose list of answers is empty.")
    return passages


def _records(source: str, encoding: str | None) -> Iterator[tuple[str, Mapping[str, Any]]]:
    try:
        yield from read_records(source, encoding)
    except UsageError as error:  # The reader's advice names the corpus's option.
        raise UsageError(re.sub("--encoding ?", "qa:encoding=", str(error))) from error


def _value(record: Mapping[str, Any], where: str, *names: str) -> Any:
    """A table has both columns where some of its records have `answer`, and others `answers`."""
    values = (record[key] for name in names if (key := find_field(record, name)))
    if (value := next((value for value in values if value not in (None, "")), None)) is None:
        raise UsageError(f"{where} has no {names[-1]}. Each record needs a question, an answer and a context.")
    return value


def _answers(value: Any, where: str) -> list[str]:
    if isinstance(value, str) and value.lstrip().startswith(("['", '["', "[]", "{'", '{"')):
        # In a table's cell, a list is saved as its spelling.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(value.strip())
    if isinstance(value, Mapping) and "text" in value:  # As in SQuAD.
        value = value["text"]
    return [_text(each, where, "answer") for each in (value if isinstance(value, list) else [value])]


def _text(value: Any, where: str, name: str) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int | float):
        raise UsageError(f"{where}: the {name} must be text, not {type(value).__name__}.")
    if not (text := str(value).replace("\r\n", "\n").strip()):
        raise UsageError(f"{where}: the {name} is empty.")
    return text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair, which no tokenizer takes.
