"""Parse a column of dates or timestamps as days since 1970."""

import re
import warnings

import numpy as np

from initlab.core.errors import require

MONTH_PATTERN = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE_PATTERN = re.compile(
    rf"(\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d)?\d\d|\d{{4}}-\d\d"
    rf"|\d\d?[- ]{MONTH_PATTERN}[- ,]+(\d\d)?\d\d"
    rf"|{MONTH_PATTERN} \d\d?,? \d{{4}})([ t]\d\d?:\d\d.*)?"
)
TWO_DIGIT_YEAR_FORMATS = ("%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%y")


def is_date_sample(sample: list[str]) -> bool:
    """`sample` holds distinct results of `fold_text`."""
    return 2 * sum(bool(DATE_PATTERN.fullmatch(text)) for text in sample) > len(sample)


def parse_dates(texts: list[str], date_format: str | None, column_label: str) -> np.ndarray:
    """One format must fit all of `texts`, and all formats that fit must agree."""
    import pandas as pd
    from pandas.tseries.api import guess_datetime_format

    with warnings.catch_warnings(action="ignore"):
        formats = ["ISO8601", *TWO_DIGIT_YEAR_FORMATS]
        is_year_first = texts[0][:4].isdecimal()
        for is_day_first in (False, not is_year_first):
            formats.append(guess_datetime_format(texts[0], is_day_first))
        candidates = []
        for candidate in [date_format] if date_format else filter(None, dict.fromkeys(formats)):
            times = pd.to_datetime(texts, format=candidate, errors="coerce", utc=True)
            days = (times - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
            candidates.append(np.asarray(days, float))

    days = min(candidates, key=lambda values: int(np.isnan(values).sum()))
    require(
        not np.isnan(days).any(),
        f"{column_label} holds dates, but {texts[np.isnan(days).argmax()][:60]!r} does not have "
        "the format of the others. Correct it, or set dataset.date_format or "
        "dataset.categorical.",
    )
    require(
        all(np.isnan(other).any() or (other == days).all() for other in candidates),
        f"{column_label} is ambiguous: in {texts[0]} the day or the month may be first. Set its "
        "format, as in \"dataset.date_format='%d/%m/%Y'\".",
    )
    return days
