"""What `load` gives in place of a value that it could not restore."""

from typing import Any, NoReturn

from .._errors import DeviceError, Error, NewerFormat


class Unrestorable(Error):
    """An error that already names the value's key path."""


class UnrestorableOnDevice(Unrestorable, DeviceError):
    """One whose cause is a `DeviceError`, and which is caught as that."""


class UnrestorableNewer(Unrestorable, NewerFormat):
    """One whose cause is a `NewerFormat`, and which is caught as that."""


class Missing:
    """Stands in for a value. Any use raises the error that kept it from being restored."""

    __slots__ = ("_error",)

    def __init__(self, error: Unrestorable) -> None:
        self._error = error

    def __repr__(self) -> str:
        return f"<{self._error}>"

    def _fail(self, *_: object, **__: object) -> NoReturn:
        raise type(self._error)(*self._error.args) from self._error.__cause__


for _names in (
    "getattr call bool str format hash eq ne lt le gt ge len iter contains getitem setitem",
    "int float index fspath reduce_ex neg abs add radd sub rsub mul rmul truediv rtruediv",
):
    for _name in _names.split():
        setattr(Missing, f"__{_name}__", Missing._fail)


class Incomplete(dict[Any, Any]):
    """A dict with a `Missing` value. Asking for that one raises, so that it is not passed on."""

    def __getitem__(self, key: Any) -> Any:
        value = super().__getitem__(key)
        return value._fail() if type(value) is Missing else value

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401
