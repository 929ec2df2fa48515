"""The base of every object in a chat request: each field is honoured, asks for nothing, or is refused."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from edge.runtime.errors import InputError

_MAX_VALUES = 200_000
"""Parsed, a body of many small values takes many times its size."""
_LONGEST_NAME = 100

Self = TypeVar("Self", bound="Schema")


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid")

    ignored: ClassVar[tuple[str, ...]] = ()
    """The fields that could not change a reply, whatever they hold."""
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """The fields that cannot be honoured, each with the values by which it asks for nothing."""
    shorthand: ClassVar[str] = ""
    """The field that a bare text or list stands for, in place of the whole object."""

    @classmethod
    def parse(cls: type[Self], body: bytes) -> Self:
        """Raises an InputError that names the first field at fault."""
        if len(body) > _MAX_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > _MAX_VALUES:
            raise InputError(f"the request is over the limit of {_MAX_VALUES:,} JSON values")
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
        name = ".".join(map(str, fault["loc"]))[:_LONGEST_NAME]
        if fault["type"] == "extra_forbidden":
            raise InputError(f"{name} is not supported; leave it out")
        cause = fault["msg"].removeprefix("Value error, ")
        raise InputError(f"{name}: {cause}" if name else cause)

    @model_validator(mode="before")
    @classmethod
    def _without_empty_fields(cls, given: Any) -> Any:
        if cls.shorthand and isinstance(given, (str, list)):
            return {cls.shorthand: given}
        if not isinstance(given, dict):
            return given
        fields = {
            name: value for name, value in given.items() if value is not None and name not in cls.ignored
        }
        for name, values in cls.neutral.items():
            if fields.pop(name, values[0]) not in values:
                raise ValueError(f"{name} is not supported; leave it out, or send {json.dumps(values[0])}")
        return fields
