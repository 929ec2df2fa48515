"""A pretrained model's float bundle beside transformers' greedy `generate`, on real inputs.

python -m benchmarks.pretrained FLOAT_BUNDLE DATA [COUNT]

BLIP's oracle reads each photo with its own processor. SmolVLM2's processor gets our frames, and makes its
own prompts: for each input, for a second turn about it, and for it beside the input before.
"""

import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import edge
from edge.datasets.examples import Example, by_source
from edge.runtime.bundle import Bundle
from edge.runtime.machine import keep_freed_memory
from edge.tasks import TASKS
from tests.transformers_models import Oracle

_TOKENS = 32

Groups = dict[Path, list[Example]]
Comparison = tuple[str, str, str]
"""What was asked about, our text, and transformers'."""


def answers(ours: Any, oracle: Oracle, groups: Groups) -> Iterator[Comparison]:
    for source, examples in groups.items():
        questions, photo = [example.question for example in examples], edge.runtime.read_image(source)
        for question, answer in zip(questions, ours.answer(source, questions), strict=True):
            yield f"{source}, {question}", answer.text, oracle.answer(photo, question)


def chats(ours: Any, oracle: Oracle, groups: Groups) -> Iterator[Comparison]:
    def turn(role: str, *parts: Any) -> dict[str, Any]:
        return {
            "role": role,
            "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts],
        }

    def compare(name: str, *messages: dict[str, Any]) -> Comparison:
        return name, ours.chat(messages, max_tokens=_TOKENS).text, oracle.reply(list(messages), _TOKENS)

    earlier = None
    for source in groups:
        pixels = ours.feed.media.read(source)
        is_clip = getattr(pixels, "seconds", None) is not None
        part = {"type": "video", "video": pixels} if is_clip else {"type": "image", "image": pixels[0]}
        question = turn("user", part, "Describe this in one sentence.")
        yield (first := compare(str(source), question))
        yield compare(f"{source}, second turn", question, turn("assistant", first[1]), turn("user", "Why?"))
        if earlier:
            yield compare(f"{source}, two inputs", turn("user", earlier, part, "How do these differ?"))
        earlier = part


def main(bundle: str, data: str, count: str = "200") -> None:
    keep_freed_memory()
    manifest, same = Bundle(bundle).manifest, []
    oracle = Oracle(manifest.settings["backbone"])
    with edge.load(bundle) as ours:
        examples = TASKS[manifest.task].read_unlabelled(Path(data), ours.feed.media)
        groups = by_source(islice(examples, int(count)))
        for name, text, expected in (chats if ours.chats else answers)(ours, oracle, groups):
            same.append(text == expected)
            if not same[-1]:
                print(f"{name}: {text!r}, but transformers says {expected!r}", flush=True)
    print(f"{sum(same)} of {len(same)} are the same")


if __name__ == "__main__":
    main(*sys.argv[1:])
