"""Where in a state or an identity a value lies, for messages."""

import json
from typing import TypeAlias

from ._errors import Invalid
from ._native import MAX_NAME_BYTES

# A root's name, or a parent and a key. It becomes text only if something goes wrong.
KeyPath: TypeAlias = "str | tuple[KeyPath, object]"

A_KEY = object()
"""Stands for the key in the place of a value that is itself a key."""


def describe(where: KeyPath) -> str:
    """For example `state["cache"][3]`."""
    if isinstance(where, str):
        return where
    parent, key = where
    if key is A_KEY:
        return f"a key of {describe(parent)}"
    shown = json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)
    return f"{describe(parent)}[{shown}]"


def refuse(where: KeyPath, why: str) -> Invalid:
    """`why` reads after the place."""
    return Invalid(f"{describe(where)} {why}")


def type_name(value: object) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def check_text(text: str, where: KeyPath) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise refuse(where, "has text that is not valid Unicode") from None
    return text


def check_name(name: str, what: str) -> None:
    """`what` reads like "an artifact's name"."""
    if (size := len(check_text(name, what).encode())) > MAX_NAME_BYTES:
        why = f"has {size} bytes, above the limit of {MAX_NAME_BYTES}"
        raise refuse(what, f"{why}: {name[:40]!r}…")
