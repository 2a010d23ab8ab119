"""CSV input for workload and result files: any common delimiter, title rows, and a line number for errors."""

import csv
import io
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from convlab.geometry import ConvError

DELIMITERS = ",;\t|"


class Record(NamedTuple):
    line_number: int
    cells: list[str]


def read_records(content: bytes, header_columns: Collection[str]) -> tuple[Record, list[Record]]:
    """Return the header and the data records. The header is the first record with all `header_columns`.

    Column names are converted to snake case. Empty records are skipped, and so are the repeated headers
    of concatenated files.
    """
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConvError('it is not UTF-8 text. Save it as "CSV UTF-8".') from None
    for delimiter in DELIMITERS:
        records = _parse_records(text, delimiter)
        if header := _find_header(records, header_columns):
            return header, [record for record in records if _normalize_names(record.cells) != header.cells]
    raise ConvError(f"no line names the columns {' and '.join(header_columns)}.")


def select_cells(header: Record, record: Record, columns: Collection[str]) -> dict[str, str]:
    """Return the cells of `record` under those of `columns` that the header has."""
    names, cells = header.cells, record.cells
    if any(cells[len(names) :]) or set(names[len(cells) :]) & set(columns):
        raise ConvError(f"the header has {len(names)} cells, and this row {len(cells)}.")
    return {name: cell for name, cell in zip(names, cells) if name in columns}


def check_unique_columns(header: Record, columns: Collection[str]) -> None:
    for column in columns:
        if header.cells.count(column) > 1:
            raise ConvError(f"line {header.line_number}: the column {column} appears twice.")


def _find_header(records: Iterator[Record], header_columns: Collection[str]) -> Record | None:
    with suppress(ConvError):  # with the wrong delimiter, valid quoting can be a syntax error
        for line_number, cells in records:
            if set(header_columns) <= set(columns := _normalize_names(cells)):
                return Record(line_number, columns)
    return None


def _parse_records(text: str, delimiter: str) -> Iterator[Record]:
    # The appended line is a record of its own, unless an unclosed quote extends to the end of the file.
    lines = [*io.StringIO(text, newline=""), "\n"]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line_number = 1
    try:
        for row in reader:
            if row and reader.line_num == len(lines):
                raise ConvError(f'line {line_number}: a cell starts with " and has no closing quote.')
            if any(cells := [" ".join(cell.split()) for cell in row]):
                yield Record(line_number, cells)
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise ConvError(f"line {line_number}: {error}") from None


def _normalize_names(cells: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").lower().replace(" ", "_").replace("-", "_") for cell in cells]
