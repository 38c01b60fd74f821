"""Reads the operations' JSON Schemas into the few shapes that every language can express."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

Schema = dict[str, Any]

# The types of `wire.rs`, which each language maps to one of its own.
SPECIAL = {"Bytes", "Text", "Path", "Hidden", "Duration"}
SCALARS = {
    "string": "String",
    "integer": "Integer",
    "number": "Float",
    "boolean": "Boolean",
    "null": "Nothing",
}
TARGETED = ("sandbox", "files", "process", "pool")


@dataclass(frozen=True)
class Scalar:
    """`String`, `Integer`, `Float`, `Boolean`, `Nothing`, or one of `SPECIAL`."""

    name: str


@dataclass(frozen=True)
class ListOf:
    item: Type


@dataclass(frozen=True)
class MapOf:
    """Its keys are strings."""

    item: Type


@dataclass(frozen=True)
class Maybe:
    """A result that may be absent. A field says so with `is_optional`."""

    item: Type


@dataclass(frozen=True)
class Short:
    """A string in the command line's short form, or this record."""

    item: Record


@dataclass(frozen=True)
class Choice:
    """One of some strings, each with its documentation. A later release may add to them."""

    name: str
    doc: str
    values: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Field:
    name: str
    doc: str
    type: Type
    # It may be absent or null.
    is_optional: bool
    # In a result: a list that is absent when it is empty.
    is_empty_by_default: bool


@dataclass(frozen=True)
class Record:
    """Its required fields come first, in the order of their declaration."""

    name: str
    doc: str
    fields: tuple[Field, ...]


Type = Scalar | ListOf | MapOf | Maybe | Short | Choice | Record


@dataclass(frozen=True)
class Operation:
    name: str
    # Empty for those that give a sandbox and need no target.
    group: str
    method: str
    doc: str
    # `plain`, `progress` or `custom`.
    shape: str
    arguments: tuple[Field, ...]
    options: tuple[Field, ...]
    # For a language that gives the options a type. It depends on the operation's name alone, so it never changes.
    options_name: str
    result: Type

    @property
    def is_constructor(self) -> bool:
        """Whether it is a method of its class, and not of an instance."""
        return not self.group or self.name == "pool.create"

    @property
    def has_progress(self) -> bool:
        return self.shape == "progress" or self.name in ("create", "pool.create")


@dataclass(frozen=True)
class Model:
    version: str
    operations: tuple[Operation, ...]
    # What callers make, such as `Secret`; what they are given, such as `Output`. Each after those that it holds.
    inputs: tuple[Record, ...]
    outputs: tuple[Record, ...]
    choices: tuple[Choice, ...]
    error_codes: Choice

    def operation(self, name: str) -> Operation:
        return next(operation for operation in self.operations if operation.name == name)

    def groups(self) -> dict[str, list[Operation]]:
        """The operations that become generated methods."""
        groups: dict[str, list[Operation]] = {}
        for operation in self.operations:
            if operation.shape != "custom":
                groups.setdefault(operation.group, []).append(operation)
        return groups


def read(schema: Schema) -> Model:
    reader = _Reader(schema["$defs"])
    operations = tuple(reader.operation(entry) for entry in schema["operations"])
    events = {name: reader.type(entry) for name, entry in schema["events"].items()}
    given = _named([field.type for each in operations for field in each.arguments + each.options])
    returned = _named([each.result for each in operations] + list(events.values()))
    error_codes = events["error"]
    assert isinstance(error_codes, Choice)
    return Model(
        schema["version"],
        operations,
        tuple(each for each in given if isinstance(each, Record)),
        tuple(each for each in returned if isinstance(each, Record)),
        tuple(each for each in dict.fromkeys(given + returned) if isinstance(each, Choice)),
        error_codes,
    )


def pascal(name: str) -> str:
    return "".join(word.capitalize() for word in re.split("[._]", name))


def camel(name: str) -> str:
    return name[0] + pascal(name)[1:]


def _named(types: list[Type]) -> list[Record | Choice]:
    found: list[Record | Choice] = []
    for each in types:
        if isinstance(each, Record):
            found += [*_named([field.type for field in each.fields]), each]
        elif isinstance(each, Choice):
            found.append(each)
        elif not isinstance(each, Scalar):
            found += _named([each.item])
    return list(dict.fromkeys(found))


def _doc(schema: Schema) -> str:
    return " ".join(schema.get("description", "").split())


@dataclass
class _Reader:
    definitions: dict[str, Schema]

    def operation(self, entry: Schema) -> Operation:
        request = self.type(entry["request"])
        assert isinstance(request, Record)
        name = entry["name"]
        group, _, method = name.rpartition(".")
        return Operation(
            name,
            group,
            method,
            _doc(entry),
            entry["shape"],
            tuple(field for field in request.fields if not field.is_optional),
            tuple(field for field in request.fields if field.is_optional),
            "Options" if name == "create" else pascal(name.removeprefix("sandbox.")) + "Options",
            self.type(entry["result"]),
        )

    def type(self, schema: Schema, name: str = "") -> Type:
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            return Scalar(name) if name in SPECIAL else self.type(self.definitions[name], name)
        if "enum" in schema or "oneOf" in schema:
            variants = schema.get("oneOf", [schema])
            values = [(value, each) for each in variants for value in each.get("enum") or [each["const"]]]
            return Choice(
                name, _doc(schema), tuple((value, _doc(each) * ("const" in each)) for value, each in values)
            )
        if "anyOf" in schema:
            return self.union([self.type(each) for each in schema["anyOf"]])
        kind = schema["type"]
        if isinstance(kind, list):
            return self.union([self.type(schema | {"type": each}) for each in kind])
        if kind == "array":
            return ListOf(self.type(schema["items"]))
        if kind != "object":
            return Scalar(SCALARS[kind])
        if schema.get("additionalProperties"):
            return MapOf(self.type(schema["additionalProperties"]))
        required, properties = schema.get("required", []), schema.get("properties", {})
        names = dict.fromkeys([*required, *properties])
        return Record(
            name, _doc(schema), tuple(self.field(each, properties[each], each in required) for each in names)
        )

    def union(self, types: list[Type]) -> Type:
        match types:
            case [*others, Scalar("Nothing")]:
                return Maybe(others[0] if len(others) == 1 else self.union(others))
            case [Scalar("String"), Record() as record]:
                return Short(record)
        raise ValueError(f"no language has a type for {types}")

    def field(self, name: str, schema: Schema, is_required: bool) -> Field:
        found = self.type(schema)
        if isinstance(found, Maybe):
            return Field(name, _doc(schema), found.item, True, False)
        return Field(name, _doc(schema), found, False, not is_required)
