"""Errors in the user's input, and the hints in their messages."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

KeyPath = tuple[str | int, ...]


class InputError(Exception):
    """Bad input. The message is complete, so commands show it without a traceback and exit with 2."""


class KeyValidationError(ValueError):
    """Raised while validating a document; `path` is relative to the value being validated."""

    def __init__(self, path: KeyPath, message: str) -> None:
        super().__init__(message)
        self.path = path


# Characters that word processors and web pages substitute for similar ASCII characters.
_LOOKALIKE_CHARACTERS = {"\t": "a tab", "\xa0": "a no-break space", "`": "a backtick"}
_LOOKALIKE_CHARACTERS |= dict.fromkeys("\u2013\u2014\u2212", "a typographic dash")
_LOOKALIKE_CHARACTERS |= dict.fromkeys("\u2018\u2019\u201c\u201d", "a curly quote")


def format_lookalike_hint(text: str) -> str:
    return next(
        (
            f"; there is {_LOOKALIKE_CHARACTERS[character]} here, so retype it"
            for character in text
            if character in _LOOKALIKE_CHARACTERS
        ),
        "",
    )


def format_unknown_name(kind: str, name: str, choices: Iterable[str]) -> str:
    """Return the message for an unknown `name` of this `kind`, with the closest match and the `choices`."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    message = f"unknown {kind} '{name}'"
    if not by_lower_case:
        return f"{message}; there are none to choose from"
    nearest = get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    hint = f"; did you mean '{by_lower_case[nearest[0]]}'?" if nearest else "."
    names = list(by_lower_case.values())
    return f"{message}{hint} Choices: {', '.join(names[:24])}{', ...' if len(names) > 24 else ''}"


def require_known_name(path: KeyPath, kind: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise KeyValidationError(path, format_unknown_name(kind, name, choices))
