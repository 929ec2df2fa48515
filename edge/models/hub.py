"""Reads a model that transformers saved, from the hub or a folder. It opens only JSON and safetensors."""

import json
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils import HFValidationError, validate_repo_id
from tokenizers import Tokenizer
from torch import Tensor, nn

from edge.runtime.errors import EdgeError, one_line

Names = Mapping[str, str | tuple[str, ...]]
"""From our modules and tensors to theirs. `#` is a layer's number, `a|b` the first that is there, and several
are concatenated."""

_WEIGHTS = "model.safetensors"


def download(repository: str, file: str, revision: str) -> Path | None:
    """None if the repository has no such file. A copy that was cut short in the cache is fetched again."""
    try:
        path = Path(hf_hub_download(repository, file, revision=revision))
        if _is_cut(path):
            path = Path(hf_hub_download(repository, file, revision=revision, force_download=True))
        return path
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The hub's errors have no common base.
        raise EdgeError(
            f"cannot download {file} of {repository} ({type(error).__name__}); check the name and connect to "
            "huggingface.co, or copy its cache here from a machine that can"
        ) from error


def _is_cut(path: Path) -> bool:
    try:
        if path.suffix == ".safetensors":
            safetensors.safe_open(path, "pt")
        elif path.suffix == ".json":
            json.loads(path.read_bytes())
    except (ValueError, safetensors.SafetensorError):
        return True
    return False


class Saved:
    """Each file is fetched when it is needed, so a wrong model is refused before its weights come."""

    def __init__(self, source: str, revision: str) -> None:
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
        if not self._local:
            self._revision = path.parent.name  # The other files come from the same commit.
        self.config = self._json(path)
        self.origin = source if self._local else f"{source} at {self._revision}"

    def require_architecture(self, name: str) -> None:
        if name not in (found := self.config.get("architectures") or [self.config.get("model_type")]):
            raise EdgeError(f"{self.source} is a {found[0]}, and this model reads only a {name}")

    def require(self, config: Mapping[str, Any], **wanted: Any) -> None:
        """Refuses a value other than the wanted one, which is also what a missing key means."""
        for key, value in wanted.items():
            if config.get(key) not in (None, value):
                raise EdgeError(f"{self.source} has {key} {config[key]}, and only {value} is supported")

    def image_processing(self) -> dict[str, Any]:
        if path := self._find("preprocessor_config.json"):
            return self._json(path)
        nested = (
            self._json(path).get("image_processor") if (path := self._find("processor_config.json")) else None
        )
        return nested or self._json(self._require("preprocessor_config.json"))

    def tokenizer(self) -> Tokenizer:
        """With nothing added or cut: the prompt says what goes around a question."""
        path = self._require("tokenizer.json")
        try:
            return Tokenizer.from_str(json.dumps(self._json(path) | dict.fromkeys(_ADDITIONS)))
        except EdgeError:
            raise
        except Exception as error:  # The library raises a bare Exception.
            raise EdgeError(f"{path} is not a tokenizer: {one_line(error)}") from error

    @torch.no_grad()
    def load(self, model: nn.Module, names: Names) -> None:
        """Fills every parameter."""
        with ExitStack() as stack:
            try:
                files = [stack.enter_context(safetensors.safe_open(path, "pt")) for path in self._weights()]
            except (OSError, KeyError, safetensors.SafetensorError) as error:
                raise EdgeError(f"the weights of {self.source} are damaged: {one_line(error)}") from error
            holders = {key: file for file in files for key in file.keys()}  # noqa: SIM118

            def read(choices: list[str]) -> Tensor:
                for key in choices:
                    if key in holders:
                        return holders[key].get_tensor(key)
                raise EdgeError(f"the weights of {self.source} lack {choices[0]}")

            for key, weight in model.named_parameters():
                theirs = their_keys(key, names)
                found = torch.cat([read(choices) for choices in theirs])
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


_ADDITIONS = ("post_processor", "truncation", "padding")


def their_keys(key: str, names: Names) -> list[list[str]]:
    layer = re.search(r"\.(\d+)\.", key)
    general = key.replace(layer[0], ".#.") if layer else key
    module, dot, leaf = (general, "", "") if general in names else general.rpartition(".")
    parts = names[module]
    return [
        [f"{name}{dot}{leaf}".replace("#", layer[1] if layer else "") for name in part.split("|")]
        for part in ([parts] if isinstance(parts, str) else parts)
    ]
