"""Formatting of counts and lists for messages."""

import re
from collections.abc import Iterable


def escape_control_characters(text: str) -> str:
    """Escape the characters that a terminal would interpret. Line breaks are kept."""
    pattern = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(pattern, lambda match: repr(match[0])[1:-1], text)


def format_count(count: int, noun: str) -> str:
    """Return "1 row" or "1,200 rows"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def join_words(words: Iterable[str], conjunction: str = "and") -> str:
    """Return "a, b and c"."""
    *leading_words, last_word = words
    if not leading_words:
        return last_word
    return f"{', '.join(leading_words)} {conjunction} {last_word}"


def format_truncated_list(items: Iterable[str], max_items: int = 60) -> str:
    """Return the first `max_items` items, and the number of omitted items."""
    items = list(items)
    text = ", ".join(items[:max_items]) or "none"
    if len(items) > max_items:
        text += f" and {len(items) - max_items:,} more"
    return text
