"""A reader that answers the question tasks from the prompt's text alone, and chat templates of the usual kinds."""

import re
from collections import Counter
from dataclasses import replace

from tokenizers import Tokenizer

from ropebench.results.records import Response

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML = TURNS + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def instruct(model, template=CHATML):
    tokenizer = Tokenizer.from_str(model.tokenizer.to_str())
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.encode_special_tokens = True
    return replace(model, tokenizer=tokenizer, chat_template=template)


def read(prompt):
    text, _, question = prompt.rpartition("\nQuestion: ")
    question = question.partition("?")[0]
    if "secret" in question:
        keys = re.split(", | and ", question.partition(" for ")[2])
        return [value for key, value in re.findall(r"for (\S+) is (\S+)\.", text) if key in keys]
    if "variables" in question:
        names = [question.split()[-1]]
        for name, source in re.findall(r"Let (\w+) = (\w+)\.", text):
            names += [name] if source in names else []
        return names[1:]
    if "ten words" in question:
        return [word for word, _ in Counter(re.findall(r"\d+\. (\S+)\n", text)).most_common(10)]
    if "three" in question:
        return [word for word, _ in Counter(re.findall(r"\b[a-z]{6}\b", text)).most_common(3)]
    return re.findall(rf"The keeper of {question.split()[-1]} is (\w+)", text)


def respond(model, request):
    prompts = (model.tokenizer.decode(request.prompt(index), False) for index in range(len(request.branches)))
    outputs = [" " + ", ".join(read(prompt)) + "." for prompt in prompts]
    assert all(len(model.encode(text)) <= new for text, new in zip(outputs, request.new_tokens, strict=True))
    return Response(outputs=outputs)


def mean_score(task, samples, length, shown=None):
    marks = []
    for sample in samples:
        request = task.probe(sample, length).checked(task.name, length, shown or length)
        request = request.cropped(shown or length, task.model.bos)
        ((sums, _),) = task.score(sample, request, respond(task.model, request)).values()
        marks += sums
    return sum(marks) / len(marks)
