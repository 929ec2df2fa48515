"""BLIP reads a question between BERT's two marks, and attends across to the photo."""

from collections.abc import Sequence

from edge.runtime.processors.base import Message, Processor, Prompt, Segment, Visual
from edge.runtime.text import required_token

SPECIAL_TOKENS = ("[CLS]", "[SEP]")


class BlipProcessor(Processor):
    def prompt(self, messages: Sequence[Message]) -> Prompt:
        ((_, (photo, question)),) = messages
        assert isinstance(photo, Visual)
        first, last = (required_token(self.tokenizer, text) for text in SPECIAL_TOKENS)
        tokens = [first, *self.tokenizer.encode(question).ids, last]
        return Prompt([Segment(tokens, photo)])


PROCESSOR = BlipProcessor
