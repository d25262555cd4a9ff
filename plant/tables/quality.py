"""Quality columns of a log: which signal each describes, and which rows it does not mark as good."""

import re
from collections.abc import Collection

import numpy as np

from ..array_types import FloatArray, Mask
from .reader import Table, normalize_label

_QUALITY_NAMES = "quality|status|validity|(?:is)?valid|isgood|questionable"
# Such as `Quality`, `StatusCode`, `T1_quality` and `Quality T1`, after `normalize_label`.
_QUALITY_LABEL = re.compile(rf"(.*?)(?:opc|data)?(?:{_QUALITY_NAMES})(?:code|flag|text)?(.*)")
# Alone these may name a signal, such as a flow Q. After a signal's name they mean its quality.
_ABBREVIATED_LABEL = re.compile(r"(.+?)(?:q|qc|qual|flag)")
_GOOD_WORDS = r"(?!.*\b(?:not?|bad|uncertain)\b)(?:.*\bgood.*|ok|okay|valid|normal|gut|true|yes)"
_BAD_WORDS = "bad|uncertain|questionable|timeout|fail|fault|error|invalid|stale|offline|no data"
# Whatever its label, a column is a quality if many of its cells are one of these words.
_QUALITY_WORDS = ("good", "uncertain", "gut", "schlecht")
_SAMPLE_ROW_COUNT, _MIN_QUALITY_WORD_FRACTION = 1000, 0.25
_DA_GOOD, _UA_UNCERTAIN = 0xC0, 0x4000_0000
# Codes that historians use for good. One counts as good only if its column has no other code.
_CONSTANT_GOOD_CODES = (0, 1, 3, 100)


def find_quality_columns(table: Table, value_column: int, signal_columns: Collection[int]) -> list[int]:
    """The quality columns that describe `value_column`. `signal_columns` hold values, whatever their name."""
    names = [normalize_label(label) for label in table.labels]
    named, unnamed = [], []
    for column in range(len(names)):
        subject = None if column in signal_columns else _find_subject(table, column, names)
        if subject == "":
            unnamed.append(column)
        elif subject in (names[value_column], names[value_column].removesuffix("value")):
            named.append(column)
    # In `u,Quality,y,Quality`, each describes the values before it.
    if len(unnamed) > len({names[column] for column in unnamed}) and max(signal_columns) < unnamed[-1]:
        unnamed = [next(column for column in unnamed if column > value_column)]
    return named + unnamed


def _find_subject(table: Table, column: int, names: list[str]) -> str | None:
    """The name of the signal whose quality `column` holds: empty for all, or None if it is no quality."""
    name = names[column]
    if match := _QUALITY_LABEL.fullmatch(name):
        return match[1] + match[2]
    subjects = {other.removesuffix("value") for other in names if other != name} - {""}
    if _has_quality_words(table, column):
        affixes = [subject for subject in subjects if name.startswith(subject) or name.endswith(subject)]
        return max(affixes, key=len, default="")
    return match[1] if (match := _ABBREVIATED_LABEL.fullmatch(name)) else None


def _has_quality_words(table: Table, column: int) -> bool:
    if not table.is_text(column):
        return False
    cells = table.get_cells(column)
    words = cells.iloc[:: max(len(cells) // _SAMPLE_ROW_COUNT, 1)].astype(str).str.strip().str.lower()
    return bool(words.isin(_QUALITY_WORDS).mean() >= _MIN_QUALITY_WORD_FRACTION)


def find_bad_rows(table: Table, column: int, rows: Mask, has_row_per_tag: bool) -> Mask:
    """Which of one signal's `rows` the quality `column` does not mark as good."""
    name = normalize_label(table.labels[column])
    if "questionable" in name:
        return rows & (table.read_numbers(column) > 0)
    if not table.is_text(column):
        codes = table.read_numbers(column)
        return rows & (
            codes != 1 if re.search("valid|isgood", name) else _find_bad_codes(table, column, codes)
        )
    indices, unique_cells = table.get_cells(column).factorize(use_na_sentinel=False)
    words = unique_cells.fillna("").astype(str).str.normalize("NFKC").str.strip().str.lower()
    is_good, is_bad, is_blank = (
        np.asarray(mask)[indices]
        for mask in (words.str.fullmatch(_GOOD_WORDS), words.str.contains(_BAD_WORDS), words == "")
    )
    if (rows & is_good).any():
        return np.asarray(rows & ~is_good)
    if (rows & is_blank).any() or is_good.any():  # Some exports mark only the bad rows.
        return np.asarray(rows & ~is_blank)
    # Beside a column for each signal, `Status` may be the machine's mode, such as `Heating`.
    if ("status" in name and not has_row_per_tag) or not (is_unknown := rows & ~is_bad).any():
        return np.asarray(rows & is_bad)
    raise _make_ambiguous_quality_error(
        table, column, f"'{table.get_cells(column).iloc[is_unknown.argmax()]:.40}'"
    )


def _find_bad_codes(table: Table, column: int, codes: FloatArray) -> Mask:
    """Zero is bad in OPC DA and good in OPC UA, so the column's other codes must tell which it is."""
    is_blank, distinct_codes = np.isnan(codes), np.unique(codes[np.isfinite(codes)])
    if (distinct_codes % 1).any():  # A measured quantity, such as the quality of steam.
        return np.zeros(len(codes), bool)
    # A UA code is negative if it was exported as signed.
    is_ua_bad = (codes >= _UA_UNCERTAIN) | (codes < 0)
    is_da_good = (np.where(is_ua_bad | is_blank, 0, codes).astype(np.int64) & _DA_GOOD) == _DA_GOOD
    if is_da_good.any():
        return np.asarray(~is_da_good)
    if is_ua_bad.any():
        return np.asarray(is_ua_bad | ((codes % 0x10000 != 0) & (codes < 0x10000)))
    if len(distinct_codes) > 1 or not np.isin(distinct_codes, _CONSTANT_GOOD_CODES).all():
        raise _make_ambiguous_quality_error(
            table, column, " and ".join(f"{code:.0f}" for code in distinct_codes[:2])
        )
    # Where nearly all cells are empty, the code marks the exceptions.
    return is_blank if is_blank.mean() < 0.5 else ~is_blank


def _make_ambiguous_quality_error(table: Table, column: int, example: str) -> Exception:
    return table.make_error(
        f"{table.describe_column(column)} holds {example}, expected Good, Bad or OPC codes, "
        "so it is unclear which rows are good; "
        "write Good or Bad there, or rename the column if it is no quality"
    )
