"""Parse formatted numbers, such as 1,234.5 or 1.234,5 or $12 or (3) or 12 kg."""

import re
import unicodedata
from typing import NamedTuple

MISSING_TEXTS = ("", "?", "na", "n/a", "#n/a", "nan", "null", "<na>")
# These also mean missing in a numeric column. In a text column they may be categories.
MISSING_NUMBER_TEXTS = (*MISSING_TEXTS, "none", "-", "--", ".", "–", "—")
CURRENCY_PATTERN = r"(?:us|r|a|c)?\$|[€£¥₹₩₽]|usd|eur|gbp|chf"
NUMBER_PATTERN = re.compile(
    rf"(?P<sign>[-+(]?) ?(?P<before>{CURRENCY_PATTERN})? ?(?P<late_sign>[-+(]?)"
    r"(?P<digits>[\d.,](?:[\d.,' ]*[\d.,])?)(?P<power>e[-+]?\d+)?"
    rf" ?(?P<after>{CURRENCY_PATTERN}|%|[°a-zμ]{{1,7}}[23]?(?:/[a-z]{{1,4}}[23]?)?)?(?P<end>[-)]?)"
)
# Assumes a decimal point. Digit groups have length 3, or follow the Indian format 12,34,567.
DIGITS_PATTERN = re.compile(
    r"(\d+|[1-9]\d{0,2}([,' ])(\d{3}\2)*\d{3}|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?|\.\d+"
)
SWAP_SEPARATORS = str.maketrans(",.", ".,")
ASCII_SIGNS = str.maketrans("−’", "-'")
INVISIBLE_CHARACTERS = "\u200b\u200c\u200d\u200e\u200f\u2060\ufeff\u00ad"


class Number(NamedTuple):
    value: float
    unit: str


def normalize_text(text: str) -> str:
    """Apply NFC normalisation, collapse whitespace, and strip invisible characters."""
    return " ".join(unicodedata.normalize("NFC", text).split()).strip(f"{INVISIBLE_CHARACTERS} ")


def fold_text(text: str) -> str:
    """Normalise `text` for case-insensitive comparison."""
    return normalize_text(unicodedata.normalize("NFKC", text)).casefold()


def fold_category(text: str) -> str:
    """Like `fold_text`, but also ignore a full stop after a word."""
    return re.sub(r"(?<=\w)\.$", "", fold_text(text))


def parse_number(text: str, decimal_mark: str) -> Number | None:
    """`text` is a result of `fold_text`, and `decimal_mark` is "point" or "comma"."""
    match = NUMBER_PATTERN.fullmatch(text.translate(ASCII_SIGNS))
    if not match:
        return None
    digits = (
        match["digits"].translate(SWAP_SEPARATORS) if decimal_mark == "comma" else match["digits"]
    )
    signs = match["sign"] + match["late_sign"] + match["end"]
    if not DIGITS_PATTERN.fullmatch(digits) or signs not in ("", "+", "-", "()"):
        return None
    if match["power"] and not digits.replace(".", "").isdecimal():
        return None
    value = float(re.sub("[,' ]", "", digits) + (match["power"] or ""))
    unit = (match["before"] or "") + (match["after"] or "")
    return Number(value if signs in ("", "+") else -value, unit)


def is_number(text: str) -> bool:
    """Accept either decimal mark, but no alphabetic unit, because "1st" and "3d" are names."""
    number = parse_number(fold_text(text), "point") or parse_number(fold_text(text), "comma")
    return number is not None and not number.unit.isalpha()
