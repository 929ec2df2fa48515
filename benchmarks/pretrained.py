"""A pretrained model's float bundle beside transformers' greedy `generate`, on real inputs.

python -m benchmarks.pretrained FLOAT_BUNDLE DATA [COUNT]

BLIP's oracle reads each photo with its own processor. SmolVLM2's gets our frames, and makes its own prompt.
"""

import sys
from itertools import islice
from pathlib import Path

import edge
from edge.datasets.examples import by_source
from edge.runtime.bundle import Bundle
from edge.runtime.machine import keep_freed_memory
from edge.tasks import TASKS
from tests.transformers_models import Oracle


def main(bundle: str, data: str, count: str = "200") -> None:
    keep_freed_memory()
    manifest, same = Bundle(bundle).manifest, []
    oracle = Oracle(manifest.settings["backbone"])
    with edge.load(bundle) as ours:
        examples = TASKS[manifest.task].read(Path(data), "test", ours.feed.media)
        for source, group in by_source(islice(examples, int(count))).items():
            questions = [example.question for example in group]
            if manifest.task == "vqa":
                expected = [oracle.answer(edge.runtime.read_image(source), text) for text in questions]
            else:
                frames = ours.feed.media.read(source)
                asked = manifest.processor.instruction.replace("$medium", "video")
                expected = [oracle.chat(frames, asked, frames.seconds)]
            for result, text in zip(ours.answer(source, questions), expected, strict=True):
                same.append(result.text == text)
                if not same[-1]:
                    print(f"{source}: {result.text!r}, but transformers says {text!r}", flush=True)
    print(f"{sum(same)} of {len(same)} are the same")


if __name__ == "__main__":
    main(*sys.argv[1:])
