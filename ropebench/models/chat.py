"""A model's chat template: what stands around a user's message, and what a reasoning model adds to its answer."""

import re
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache

from tokenizers import Tokenizer

from ropebench.errors import UsageError, require
from ropebench.models.model import Model

THINK, END_THINK = "<think>", "</think>"
# What ends the thinking, in the formats of Qwen and DeepSeek, of Magistral, of gpt-oss and of Gemma 4.
THINKING_ENDS = (END_THINK, "[/THINK]", "<|channel|>final<|message|>", "<channel|>")
THINKING_STARTS = (THINK, "[THINK]", "<|channel|>analysis", "<|channel>thought")
# Some templates state today's date, which would give other prompts, and other results, each day.
FIXED_DATE = datetime(2025, 1, 1)
DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
USER_MARK, ANSWER_MARK = "ROPEBENCHUSERTEXT", "ROPEBENCHANSWERTEXT"


@dataclass(frozen=True)
class Frame:
    """The template's text before a user's message, and from its end to the first word of the answer."""

    opening: str
    closing: str


def render(model: Model, messages: list[dict[str, str]], **options: bool) -> str:
    """The options are those of Transformers' `apply_chat_template`, which also runs the template in its sandbox."""
    if model.chat_template is None:
        raise UsageError(f"{model.name} has no chat template. Use an instruct model, or plain text.")
    utilities = require("transformers.utils.chat_template_utils", "A chat template")
    template = DATE_CALL.sub(lambda call: repr(FIXED_DATE.strftime(call[2])), model.chat_template)
    try:
        texts, _ = utilities.render_jinja_template(
            [messages], chat_template=template, **model.special_tokens, **options
        )
    except Exception as error:  # A template is a program, and can fail in any way.
        raise UsageError(f"The chat template of {model.name} fails: {error}. Go without it.") from error
    return texts[0]


@lru_cache(maxsize=4)
def frame(model: Model, thinking: bool = False) -> Frame:
    """Unless `thinking` is wanted, the closing leads past a reasoning model's thoughts, which it leaves empty."""
    user, answer = {"role": "user", "content": USER_MARK}, {"role": "assistant", "content": ANSWER_MARK}
    prompt = render(model, [user], add_generation_prompt=True, enable_thinking=thinking)
    if prompt.count(USER_MARK) != 1:
        raise UsageError(f"The chat template of {model.name} does not show the user's message once. Go without it.")
    if not thinking:
        # A template with no switch may still show, in a finished turn, how an answer starts with no thoughts.
        answered, found, _ = render(model, [user, answer], enable_thinking=False).partition(ANSWER_MARK)
        if found and answered.startswith(prompt) and answered[len(prompt) :].strip():
            prompt = answered
        if prompt.rstrip().endswith(THINK):
            prompt += f"\n{END_THINK}\n\n"
    return Frame(*prompt.split(USER_MARK))


def without_thinking(output: str, closing: str = "") -> str:
    """What follows the thoughts, which the `closing` of the prompt may have begun. Unfinished ones hold no answer."""
    *thoughts, answer = re.split("|".join(map(re.escape, THINKING_ENDS)), output)
    if not thoughts and closing.rstrip().endswith(THINKING_STARTS):
        return ""
    return re.split("|".join(map(re.escape, THINKING_STARTS)), answer)[0]


@lru_cache(maxsize=2)
def _markup_tokenizer(model: Model) -> Tokenizer:
    tokenizer = Tokenizer.from_str(model.tokenizer.to_str())
    tokenizer.encode_special_tokens = False
    return tokenizer


def encode_markup(model: Model, text: str) -> list[int]:
    """As `Model.encode`, but a special token's spelling gives that token."""
    return _markup_tokenizer(model).encode(text, add_special_tokens=False).ids


def encode_inside(model: Model, text: str, markup: bool = False) -> list[int]:
    """The tokens of a text that follows others. Alone, some tokenizers would put a space before it."""
    encode = encode_markup if markup else Model.encode
    lead_in, tokens = encode(model, "\n"), encode(model, "\n" + text)
    return tokens[len(lead_in) :] if tokens[: len(lead_in)] == lead_in else encode(model, text)


def chat_prompt(model: Model, text: str, room: int) -> list[int]:
    """One user's message in the template. If that exceeds `room`, the start of the message is cut off."""
    around = frame(model)
    whole = encode_markup(model, around.opening + text + around.closing)
    if len(whole) <= room and encode_markup(model, text) == model.encode(text):
        return whole
    opening, closing = encode_markup(model, around.opening), encode_inside(model, around.closing, markup=True)
    if (kept := room - len(opening) - len(closing)) < 1:
        raise UsageError(f"The chat template takes {room - kept} of the {room} tokens that --new-tokens leaves.")
    return opening + encode_inside(model, text)[-kept:] + closing
