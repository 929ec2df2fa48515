"""A processor turns a chat's messages into a model's prompt. Each family of models has a module here."""

from importlib import import_module
from importlib.util import find_spec

from tokenizers import Tokenizer

from edge.runtime.bundle import ProcessorSpec
from edge.runtime.errors import EdgeError
from edge.runtime.processors.base import Processor


def open_processor(spec: ProcessorSpec, tokenizer: Tokenizer, picture_tokens: int) -> Processor:
    """`picture_tokens` is how many vectors `encode` makes of one picture."""
    module = f"{__name__}.{spec.family}"
    if not spec.family.isidentifier() or not find_spec(module):
        raise EdgeError(f"this edge has no processor for {spec.family!r} models; upgrade edge")
    return import_module(module).PROCESSOR(spec, tokenizer, picture_tokens)
