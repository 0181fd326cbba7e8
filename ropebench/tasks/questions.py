"""What tasks that ask questions share: the prompt around a haystack, its exact length, and marking the answers."""

import re
import unicodedata
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ropebench.data.samples import Sample
from ropebench.errors import UsageError
from ropebench.models import chat
from ropebench.models.backend import Questions, Request
from ropebench.results.records import Metric, Response
from ropebench.tasks.task import Scores, Task

MAX_QUESTIONS = 1024
# An answer may take the tokens of the expected one, and these many more: in all, and for each expected string.
SPARE_TOKENS, SPARE_TOKENS_EACH = 8, 6
# A decoded token takes about as long as these many of a prefill.
DECODING_COST = 10
# Thai, kana, Han and Hangul, in which an answer may touch the words around it.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# A word, or a number with its separators, or any other character.
UNIT = re.compile(rf"[^\W_{UNSPACED}]+(?:(?<=\d)[.,]\d{{1,3}}(?!\d))*|\S")


@dataclass(frozen=True)
class Question:
    text: str
    answer_opening: str
    """The answer's first words, with which the prompt ends."""
    expected: list[str]
    any_one: bool = False
    """Whether one of the expected strings is a full answer. If not, each earns its share."""
    new_tokens: int = 0
    """A floor under the answer's length."""

    def mark(self, answer: str) -> float:
        found = [holds(answer, string) for string in self.expected]
        return float(any(found)) if self.any_one else sum(found) / len(found)


def holds(answer: str, expected: str) -> bool:
    """Whether `expected` stands in `answer` as whole words, in any letter case. So 12345 is not found in 123456."""

    def units(text: str) -> str:
        plain = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
        return f" {' '.join(UNIT.findall(plain))} "

    return units(expected.strip().rstrip(".\u3002") or expected) in units(answer)


@dataclass(frozen=True)
class Puzzle:
    """One haystack and its questions, before they are cut to a length."""

    instruction: str
    haystack: Callable[[int], list[int]]
    """Gives exactly this many tokens."""
    smallest: int
    """The fewest tokens that the haystack can have."""
    questions: list[Question]


@dataclass(frozen=True, eq=False)
class Quiz(Questions):
    asked: list[Question] = field(default_factory=list)


@dataclass(frozen=True, eq=False, kw_only=True)
class QuestionTask(Task):
    """Scored on generated answers, with one group for each question."""

    thinking: int = 0
    """Tokens for a reasoning model to think in. With none, it is led straight to its answer."""
    uses_chat = True

    @abstractmethod
    def puzzle(self, sample: Sample, length: int) -> Puzzle: ...

    @property
    @abstractmethod
    def about(self) -> str: ...

    def metrics(self) -> list[Metric]:
        words = re.findall(r"[a-z0-9]+", re.sub(r":(tasks|file)=", " ", self.name).lower())
        return [Metric("_".join(words), about=self.about)]

    @cached_property
    def frame(self) -> chat.Frame | None:
        """None for a plain prompt."""
        return chat.frame(self.model, self.thinking > 0) if self.chat and self.model.chat_template else None

    def encode(self, text: str) -> list[int]:
        return chat.encode_inside(self.model, text)

    def minimum_length(self, sample: Sample) -> int:
        return self.length_needed(self.puzzle(sample, 0))

    def length_needed(self, puzzle: Puzzle) -> int:
        return self._quiz(puzzle, []).length + puzzle.smallest

    def probe(self, sample: Sample, length: int) -> Quiz:
        puzzle = self.puzzle(sample, length)
        if (room := length - self._quiz(puzzle, []).length) < puzzle.smallest:
            raise UsageError(f"The {self.name} task needs {self.length_needed(puzzle)} tokens or more, not {length}.")
        return self._quiz(puzzle, puzzle.haystack(room))

    def _quiz(self, puzzle: Puzzle, haystack: list[int]) -> Quiz:
        if self.frame:
            opening = chat.encode_markup(self.model, self.frame.opening + puzzle.instruction)
        else:
            opening = ([] if self.model.bos is None else [self.model.bos]) + self.model.encode(puzzle.instruction)
        return Quiz(
            prefix=np.array(opening + haystack),
            branches=[np.array(self._branch(question)) for question in puzzle.questions],
            new_tokens=[self.thinking + self._answer_tokens(question) for question in puzzle.questions],
            stop=() if self.frame else ("\nQuestion:",),
            kept=len(opening),
            asked=puzzle.questions,
        )

    def _branch(self, question: Question) -> list[int]:
        asked, answer = f"\nQuestion: {question.text}", "" if self.thinking else question.answer_opening
        if self.frame:
            return self.encode(asked) + chat.encode_inside(self.model, self.frame.closing + answer, markup=True)
        return self.encode(f"{asked}\n{answer}")

    def _answer_tokens(self, question: Question) -> int:
        sizes = [len(self.encode(f" {string}")) + SPARE_TOKENS_EACH for string in question.expected]
        opening = len(self.encode(question.answer_opening)) if self.thinking else 0
        return opening + max(question.new_tokens, SPARE_TOKENS + (max(sizes) if question.any_one else sum(sizes)))

    def _marks(self, request: Request, response: Response) -> list[float]:
        assert isinstance(request, Quiz)
        closing = self.frame.closing if self.frame else ""
        pairs = zip(request.asked, response.outputs, strict=True)
        return [question.mark(chat.without_thinking(output, closing)) for question, output in pairs]

    def score(self, sample: Sample, request: Request, response: Response) -> Scores:
        marks = self._marks(request, response)
        return {self.metrics()[0].name: (marks, [1] * len(marks))}

    def transcript(self, sample: Sample, request: Request, response: Response) -> list[dict[str, Any]]:
        assert isinstance(request, Quiz)
        return [
            {
                "prompt_tokens": request.prompt(index),
                "new_tokens": request.new_tokens[index],
                "stop": list(request.stop),
                "output": response.outputs[index],
                "expected": request.asked[index].expected,
                "score": mark,
            }
            for index, mark in enumerate(self._marks(request, response))
        ]

    def cost(self, length: int) -> float:
        if length not in self._costs:
            quiz = self._quiz(self.puzzle(Sample(0, "", np.zeros(0, dtype=np.int64)), length), [])
            self._costs[length] = 1 + (sum(map(len, quiz.branches)) + DECODING_COST * sum(quiz.new_tokens)) / length
        return self._costs[length]

    @cached_property
    def _costs(self) -> dict[int, float]:
        return {}


def check_question_count(options: dict[str, Any]) -> None:
    if options.get("questions", 1) > MAX_QUESTIONS:
        raise UsageError(f"One haystack takes at most {MAX_QUESTIONS} questions. For more, raise --samples.")
