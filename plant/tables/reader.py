"""A delimited text file as historians and spreadsheets save it: finds the table, and reads its numbers."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..errors import InputError

MAX_BYTES = 1_000_000_000
_SAMPLE_LINES = 400
_SEPARATORS = ("\t", ";", "|", ",", " ")
# A number, a date or a time, but not an instrument's tag such as 10TE101.
_VALUE_CELL = re.compile(r"[-+\u2212]?[.,]?\d[-+\d\s.,:/'%]*([eE][-+]?\d+)?|\d{8}T\d+Z?|.*\d:\d\d.*")
_LABEL_WITH_UNIT = re.compile(r"(.*?)\s*[(\[\uff08]([^()\[\]]*)[)\]\uff09]")
_BOOLEAN_WORDS = {"true": "1", "on": "1", "false": "0", "off": "0"}
# Reading these as missing keeps a column numeric, which is quicker. In a quality column they are the content.
_BAD_CELLS = ["Bad", "BAD", "bad", "Bad Input", "I/O Timeout", "No Data", "?"]
_QUALITY_NAME = re.compile("quality|status|valid")
# A number whose mark can only be a decimal one, and a number in which the mark can group thousands.
_DECIMAL = r"[-+]?[\d {other}']*{mark}\d+([eE][-+]?\d+)?"
_GROUPED = r"[-+]?[1-9]\d{{0,2}}({mark}\d{{3}})+({other}\d*)?"


def split_unit(label: str) -> tuple[str, str]:
    """`Level (mm)` is the name `Level` and the unit `mm`."""
    match = _LABEL_WITH_UNIT.fullmatch(label.strip())
    return (match[1], match[2].strip()) if match else (label.strip(), "")


def normalize_label(label: str) -> str:
    """Remove the unit, spaces and punctuation from `label`, and fold its case."""
    return re.sub(r"[\W_]", "", split_unit(label)[0]).casefold()


class Table:
    """Rows are indexed by their line in the file. `expected_names` distinguish the header from a title."""

    def __init__(self, path: Path, expected_names: Collection[str], section: str = "log") -> None:
        """`section` is the scenario's key for this table's settings, which messages point to."""
        self.path, self.section = path, section
        text = _read_text(path)
        lines = text[:1_000_000].split("\n")[:_SAMPLE_LINES]
        self._separator, rows = self._detect_separator(lines)
        first_data_row, self.labels, units = _find_header(
            rows, {normalize_label(name) for name in expected_names} - {""}
        )
        self.has_header = bool(self.labels)
        body = rows[first_data_row:]
        column_count = max(map(len, body))
        if self._separator == " " and len(self.labels) > column_count:
            raise self.make_error(
                "its header has spaces within names and between them; save it with commas or tabs"
            )
        self.labels = self.labels or [""] * column_count
        self.units = [
            (split_unit(label)[1] or unit.strip("()[] ")).strip("-")
            for label, unit in zip(self.labels, [*units, *[""] * len(self.labels)], strict=False)
        ]
        self._body, self._first_line = text.split("\n", first_data_row)[-1].encode(), first_data_row + 1
        self._column_count = max(len(self.labels), column_count)
        self._decimal_mark = self._find_decimal_mark(body)
        self._frame = self._parse_body()
        self.lines: NDArray[np.int64] = self._frame.index.to_numpy()

    def make_error(self, message: str, line: int | None = None) -> InputError:
        return InputError(f"{self.path}{f':{line}' if line else ''}: {message}")

    def describe_column(self, column: int) -> str:
        return f"column '{self.labels[column]}'" if self.labels[column] else f"column {column + 1}"

    def get_cells(self, column: int) -> Any:
        return self._frame[column]

    def is_text(self, column: int) -> bool:
        return not pd.api.types.is_numeric_dtype(self._frame[column])

    def read_numbers(self, column: int) -> NDArray[np.float64]:
        """A cell that is empty, or a word such as `Bad`, is NaN."""
        cells = self._frame[column]
        if self.is_text(column):
            text = cells.dropna().astype(str).str.strip().str.lower().replace(_BOOLEAN_WORDS)
            group_mark = "," if self._decimal_mark == "." else "."
            grouped = text.str.fullmatch(
                _GROUPED.format(mark=re.escape(group_mark), other=re.escape(self._decimal_mark))
            )
            digits = text.mask(grouped, text[grouped].str.replace(group_mark, ""))
            digits = digits.str.replace(r"(?<=\d)[\s'](?=\d{3})|\s*%$", "", regex=True)
            digits = digits.str.replace("\u2212", "-").str.replace(self._decimal_mark, ".")
            cells = pd.to_numeric(digits, errors="coerce")
            unparsed = text if cells.isna().all() else text[cells.isna() & text.str.match(r"[-+.,(<>]?\d")]
            if len(unparsed):
                location = f"'{unparsed.iloc[0]:.40}' in {self.describe_column(column)}"
                raise self.make_error(f"cannot read {location} as a number", unparsed.index[0])
            cells = cells.reindex(self._frame.index)
        values = cells.to_numpy(dtype=float, na_value=np.nan)
        return np.where(np.isfinite(values), values, np.nan)

    def find_filled_cells(self, column: int) -> NDArray[np.bool_]:
        """Cells that hold anything, so also `Bad`, which `read_numbers` does not tell from an empty cell."""
        cells = self._frame[column]
        if cells.hasnans and any(word.encode() in self._body for word in _BAD_CELLS):
            cells = self._read_frame(dtype=str, na_values=["-"])[column].reindex(cells.index)
        return np.asarray(cells.notna())

    def _detect_separator(self, lines: list[str]) -> tuple[str, list[list[str]]]:
        """Return the first separator that splits at least half of `lines` into values, and those rows."""
        for separator in _SEPARATORS:
            try:
                rows = _split_rows(lines, separator)
            except csv.Error:
                continue
            non_empty_rows = [row for row in rows if any(row)]
            if 2 * sum(len(row) > 1 and _count_value_cells(row) > 0 for row in non_empty_rows) >= max(
                len(non_empty_rows), 1
            ):
                return separator, rows
        raise self.make_error("found no table of numbers; save the log as CSV, with one column per signal")

    def _find_decimal_mark(self, sample_rows: list[list[str]]) -> str:
        """Use `sample_rows` if they are unambiguous, and otherwise every cell."""
        if mark := _find_unambiguous_mark([cell for row in sample_rows for cell in row]):
            return mark
        if self._separator != ";" and (b'"' if self._separator == "," else b",") not in self._body:
            return "."
        frame = self._read_frame(dtype=str)
        columns = [[cell.strip() for cell in frame[column].dropna().unique().tolist()] for column in frame]
        cells = [cell for column in columns for cell in column if "," in cell or "." in cell]
        if mark := _find_unambiguous_mark(cells):
            return mark
        ambiguous_cell = next((cell for cell in cells if re.fullmatch(r"[-+]?\d+,\d{3}", cell)), None)
        if ambiguous_cell and self._separator != ";":
            raise self.make_error(
                f"is the comma in '{ambiguous_cell}' a decimal mark? Save numbers with a decimal point"
            )
        for column in columns if self._separator == ";" else ():
            grouped = next((cell for cell in column if re.fullmatch(r"[-+]?\d+\.\d{3}", cell)), None)
            if grouped and any(re.fullmatch(r"[-+]?\d{3}", cell) for cell in column):
                raise self.make_error(
                    f"does the point in '{grouped}' group thousands? Save numbers ungrouped"
                )
        return "," if ambiguous_cell else "."

    def _read_frame(self, **options: Any) -> Any:
        try:
            frame = pd.read_csv(
                io.BytesIO(self._body),
                sep=r"\s+" if self._separator == " " else self._separator,
                names=range(self._column_count + 1),
                index_col=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
                **options,
            )
        except ValueError as error:
            raise self.make_error(f"its rows differ in length: {str(error).strip()}") from None
        frame.index += self._first_line
        return frame

    def _parse_body(self) -> Any:
        quality_columns = [
            column for column, label in enumerate(self.labels) if _QUALITY_NAME.search(normalize_label(label))
        ]
        na_values = {
            column: ["-", *_BAD_CELLS]
            for column in range(self._column_count + 1)
            if column not in quality_columns
        }
        frame = self._read_frame(decimal=self._decimal_mark, na_values=na_values)
        has_extra_cells = frame.iloc[:, len(self.labels) :].notna().any(axis=1)
        if has_extra_cells.any():
            cause = "has more cells than the header has names; are commas both separator and decimal mark?"
            raise self.make_error(cause, has_extra_cells.idxmax())
        return frame.dropna(how="all")


def _find_unambiguous_mark(cells: list[str]) -> str | None:
    """Return the decimal mark of a cell in which it cannot be a thousands separator."""
    for mark, group_mark in (".,", ",."):
        decimal, grouped = (
            re.compile(pattern.format(mark=re.escape(mark), other=re.escape(group_mark)))
            for pattern in (_DECIMAL, _GROUPED)
        )
        if any(decimal.fullmatch(cell) and not grouped.fullmatch(cell) for cell in cells):
            return mark
    return None


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(
                f"{path}: larger than the limit of {MAX_BYTES:,} bytes; export a shorter interval"
            )
        text = path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text (byte {error.start}); save it as CSV UTF-8") from None
    # Python's csv module writes two carriage returns on Windows.
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _split_rows(lines: list[str], separator: str) -> list[list[str]]:
    """Return one row per line. A row with a line break in a quoted cell is at the index of its last line."""
    if separator == " ":  # Neither the `#` that NumPy puts before a header nor a name's unit is a column.
        lines = [re.sub(r"(?<=\w) +(?=[(\[])", "", line.lstrip("# ")) for line in lines]
    rows: list[list[str]] = [[] for _ in lines]
    reader = csv.reader((line.strip(" ") for line in lines), delimiter=separator, skipinitialspace=True)
    for row in reader:
        rows[reader.line_num - 1] = [cell.strip() for cell in row]
    return rows


def _count_value_cells(row: Sequence[str]) -> int:
    return sum(bool(_VALUE_CELL.fullmatch(cell)) for cell in row)


def _find_header(rows: list[list[str]], expected_names: set[str]) -> tuple[int, list[str], list[str]]:
    """The index of the first row of data, the header, and the row of units below it if there is one."""
    median_value_count = int(np.median([_count_value_cells(row) for row in rows if _count_value_cells(row)]))
    data_rows = [index for index, row in enumerate(rows) if _count_value_cells(row) >= median_value_count]

    def score_header(index: int) -> tuple[int, int, int]:
        return (
            sum(normalize_label(cell) in expected_names for cell in rows[index]),
            sum(map(bool, rows[index])),
            -index,
        )

    # A title may hold values too, so a row with `expected_names` may follow the first data row.
    candidates = [
        index
        for index, row in enumerate(rows[: data_rows[len(data_rows) // 2]])
        if sum(map(bool, row)) > 1
        and not _count_value_cells(row)
        and (index < data_rows[0] or score_header(index)[0])
    ]
    if not candidates:
        return data_rows[0], [], []
    header = max(candidates, key=score_header)
    if sum(map(bool, rows[header + 1])) > 1 and not _count_value_cells(rows[header + 1]):
        return header + 2, rows[header], rows[header + 1]
    return header + 1, rows[header], []
