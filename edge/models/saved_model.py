"""Reads a model that transformers saved, from the hub or a folder. It runs no code and no pickle."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
from huggingface_hub.utils import HFValidationError, validate_repo_id
from tokenizers import Tokenizer
from torch import Tensor, nn

from edge.models.base import ChatFormat, Vocabulary
from edge.models.hub import download, download_any
from edge.runtime.errors import EdgeError, one_line

Names = Mapping[str, str | tuple[str, ...]]
"""From our modules and tensors to theirs. `#` is a layer's number, `a|b` the first that is there, and several
are concatenated."""

_WEIGHTS = "model.safetensors"
_SMALL_FILES = (
    "tokenizer.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "chat_template.jinja",
)
"""What transformers reads from the model's folder, besides the config."""
_ADDITIONS = ("post_processor", "truncation", "padding")
_PLAIN_SEARCH: dict[str, Any] = {
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id")),
}
"""The keys of a generation config that would change the likeliest reply, and their values that do not."""


class SavedModel:
    """Each file is fetched when it is needed, so a wrong model is refused before its weights come."""

    def __init__(self, source: str, revision: str, architecture: str) -> None:
        self.source, self._revision, self._local = source, revision or "main", Path(source).is_dir()
        if Path(source).is_file():
            raise EdgeError(f"{source} is a file; name the folder that transformers saved the model in")
        if Path(source, "adapter_config.json").is_file():
            raise EdgeError(f"{source} holds a LoRA adapter; merge it into the weights, and save them alone")
        try:
            if not self._local:
                validate_repo_id(source)
        except HFValidationError:
            raise EdgeError(f"{source} is neither a folder nor a name on the hub") from None
        path = self._require("config.json")
        self._folder, document = path.parent, self._json(path)
        if not self._local:
            self._revision = self._folder.name  # The other files come from the same commit.
        self.origin = source if self._local else f"{source} at {self._revision}"
        if architecture not in (found := document.get("architectures") or [document.get("model_type")]):
            raise EdgeError(f"{source} is a {found[0]}, and this model reads only a {architecture}")
        import transformers  # It takes seconds, which the other models are spared.

        self._transformers = transformers
        if not self._local:
            download_any(source, _SMALL_FILES, self._revision)
        with self._reading("settings"):
            self.config = transformers.AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
            self.generation_config = transformers.GenerationConfig()
            if (self._folder / "generation_config.json").exists():
                self.generation_config = transformers.GenerationConfig.from_pretrained(self._folder)
        self.require(self.generation_config, **_PLAIN_SEARCH)

    def require(self, config: Any, **wanted: Any) -> None:
        """Refuses a value other than the wanted one, which is also what a missing key means."""
        for key, value in wanted.items():
            found = config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)
            if found not in (None, value):
                raise EdgeError(f"{self.source} has {key} {found}, and only {value} is supported")

    def image_processor(self) -> Any:
        with self._reading("image processor"):
            auto = self._transformers.AutoImageProcessor
            return auto.from_pretrained(self._folder, trust_remote_code=False)

    def vocabulary(self) -> Vocabulary:
        """The tokenizer adds and cuts nothing: the model's processor says what goes around a question."""
        path = self._require("tokenizer.json")
        document = self._json(path) | dict.fromkeys(_ADDITIONS)
        try:
            tokenizer = Tokenizer.from_str(json.dumps(document))
        except Exception as error:  # The library raises a bare Exception.
            raise EdgeError(f"{path} is not a tokenizer: {one_line(error)}") from error
        return Vocabulary(tokenizer, [], self._chat_format())

    def _chat_format(self) -> ChatFormat:
        transformers = self._transformers
        with self._reading("chat template"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
            processor, _ = transformers.ProcessorMixin.get_processor_dict(self._folder)
            template = processor.get("chat_template") or tokenizer.chat_template or ""
            variables = {name: x for name, x in tokenizer.special_tokens_map.items() if isinstance(x, str)}
            ends = self.generation_config.eos_token_id
            end_tokens = [ends] if isinstance(ends, int) else ends or []
            return ChatFormat(
                template["default"] if isinstance(template, dict) else template, variables, end_tokens
            )

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        logs = self._transformers.logging
        verbosity = logs.get_verbosity()
        logs.set_verbosity_error()  # Its advice is about running the model in transformers.
        try:
            yield
        except EdgeError:
            raise
        except Exception as error:  # Its errors have no common base.
            raise EdgeError(f"cannot read the {what} of {self.source}: {one_line(error)}") from error
        finally:
            logs.set_verbosity(verbosity)

    @torch.no_grad()
    def load(self, model: nn.Module, names: Names) -> None:
        """Fills every parameter."""
        try:
            holders = {key: path for path in self._weights() for key in _tensor_names(path)}
        except (OSError, KeyError, safetensors.SafetensorError) as error:
            raise EdgeError(f"the weights of {self.source} are damaged: {one_line(error)}") from error

        def read(choices: list[str]) -> Tensor:
            for key in choices:
                if key in holders:  # A file that stayed open would keep in memory all that was read of it.
                    return safetensors.safe_open(holders[key], "pt").get_tensor(key)
            raise EdgeError(f"the weights of {self.source} lack {choices[0]}")

        for key, weight in model.named_parameters():
            theirs = their_keys(key, names)
            parts = [read(choices) for choices in theirs]
            found = torch.cat(parts) if len(parts) > 1 else parts[0]
            found = found.permute(0, 2, 3, 1).flatten(1) if found.ndim == 4 else found  # The patches.
            if found.squeeze().shape != weight.squeeze().shape:
                raise EdgeError(f"{theirs[0][0]} in {self.source} does not fit its config.json")
            weight.copy_(found.view_as(weight))

    def _weights(self) -> list[Path]:
        if whole := self._find(_WEIGHTS):
            return [whole]
        if index := self._find(f"{_WEIGHTS}.index.json"):
            return [
                self._require(Path(file).name) for file in sorted({*self._json(index)["weight_map"].values()})
            ]
        raise EdgeError(
            f"{self.source} has no {_WEIGHTS}, and a pickle is never loaded; save it again with transformers"
        )

    def _find(self, file: str) -> Path | None:
        if not self._local:
            return download(self.source, file, self._revision)
        return path if (path := Path(self.source, file)).is_file() else None

    def _require(self, file: str) -> Path:
        if not (path := self._find(file)):
            raise EdgeError(f"{self.source} has no {file}; save the whole model and its processor there")
        return path

    def _json(self, path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise EdgeError(f"{path} is not a JSON object: {one_line(error)}") from error


def _tensor_names(path: Path) -> list[str]:
    return safetensors.safe_open(path, "pt").keys()


def their_keys(key: str, names: Names) -> list[list[str]]:
    layer = re.search(r"\.(\d+)\.", key)
    general = key.replace(layer[0], ".#.") if layer else key
    module, dot, leaf = (general, "", "") if general in names else general.rpartition(".")
    parts = names[module]
    return [
        [f"{name}{dot}{leaf}".replace("#", layer[1] if layer else "") for name in part.split("|")]
        for part in ([parts] if isinstance(parts, str) else parts)
    ]
