"""Key paths, which tell an error's reader where in a state or an identity a value lies."""

import json
from typing import TypeAlias

from ._errors import Invalid
from ._native import MAX_NAME_BYTES

# A root's name, or a parent and a key. It becomes text only if something goes wrong.
KeyPath: TypeAlias = "str | tuple[KeyPath, object]"

A_KEY = object()
"""The last part of a key path that leads to a dict's key, and not to its value."""


def describe(where: KeyPath) -> str:
    """Writes a key path as text, such as `state["cache"][3]`."""
    if isinstance(where, str):
        return where
    parent, key = where
    if key is A_KEY:
        return f"a key of {describe(parent)}"
    # A lone surrogate is escaped, or printing the error would raise another.
    is_plain = isinstance(key, str) and key.isprintable()
    shown = json.dumps(key, ensure_ascii=not is_plain) if isinstance(key, str) else repr(key)
    return f"{describe(parent)}[{shown}]"


def refuse(where: KeyPath, why: str) -> Invalid:
    """The error for a value that is refused. `why` completes the sentence: "is a meta tensor"."""
    return Invalid(f"{describe(where)} {why}")


def type_name(value: object) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def check_text(text: str, where: KeyPath) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise refuse(where, f"has text that is not valid Unicode: {text[:80]!r}") from None
    return text


def check_name(name: str, what: str) -> None:
    """Refuses a name that cannot be stored. `what` is a phrase such as "an artifact's name"."""
    size = len(name if name.isascii() else check_text(name, what).encode())
    if size > MAX_NAME_BYTES:
        why = f"has {size} bytes, above the limit of {MAX_NAME_BYTES}"
        raise refuse(what, f"{why}: {name[:40]!r}…")
