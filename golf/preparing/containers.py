"""The readers of each kind of file. Each yields its documents, or names the place and the cause of what stops it."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from golf.preparing import DataError

MAX_DOCUMENT_BYTES = 16_000_000  # several long books; the tokenizer needs about a hundred times this in memory
MAX_LINE_CHARACTERS = 7 * MAX_DOCUMENT_BYTES  # JSON may spend six characters on a byte
MAX_ARRAY_CHARACTERS = 1_000_000_000  # an array is held in memory whole
DELIMITERS = ",;\t"
NO_DELIMITER = "\x1f"  # for a table of one column, whose cells a spreadsheet may leave unquoted
HEADER_WITHIN = 20  # lines; a title may come first
PARQUET_BATCH_ROWS = 256
BOM = "\ufeff"

decode_json = json.JSONDecoder(object_pairs_hook=tuple).decode  # pairs, so that a repeated key shows


def checked(text: str, place: str, count_lines: bool = False) -> str:
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        line = 1 + text.count("\n", 0, error.start)
        raise DataError(
            f"{place}{f', line {line}' * count_lines}: the text holds bytes that are not UTF-8, or a lone surrogate "
            f"({text[error.start]!a}). Save the file as UTF-8, with whole characters only."
        ) from None
    if size > MAX_DOCUMENT_BYTES:
        raise DataError(f"{place}: the document is larger than {MAX_DOCUMENT_BYTES:,} bytes. Split it.")
    return text


def other_keys(names: Sequence[str]) -> str:
    return f" It has {', '.join(map(ascii, names))[:200]}: name one with --text-key." if names else ""


# ---- JSON ------------------------------------------------------------------------------------------------------------


def parse_json(source: str, path: Path, first_line: int) -> Any:
    try:
        return decode_json(source.rstrip())
    except (ValueError, RecursionError) as error:
        checked(source[:1000], f"{path}, line {first_line}")
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
        raise DataError(
            f'{path}, line {line}: not valid JSON ({cause}). Write one {{"text": "..."}} on each line, or one array.'
        ) from None


def text_of(value: Any, key: str, place: str) -> str:
    texts = [item for name, item in value if name == key] if isinstance(value, tuple) else [value]
    if len(texts) != 1 or not isinstance(texts[0], str):
        advice = "" if texts else other_keys([name for name, _ in value])
        raise DataError(f'{place}: expected a string, or an object with one "{key}" that is a string.{advice}')
    return checked(texts[0], place)


def json_documents(file: IO[str], path: Path, key: str) -> Iterator[str]:
    """JSON Lines, or one array."""
    is_first = True
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
        line = line.removeprefix(BOM)  # on any line, since files get concatenated
        if not line or line.isspace():
            continue
        if is_first and line.lstrip().startswith("["):
            source = line + file.read(MAX_ARRAY_CHARACTERS)
            if len(source) > MAX_ARRAY_CHARACTERS:
                raise DataError(f"{path} is an array of over {MAX_ARRAY_CHARACTERS:,} characters. Use JSON Lines.")
            for item, value in enumerate(parse_json(source, path, number), 1):
                yield text_of(value, key, f"{path}, item {item}")
            return
        is_first = False
        if len(line) >= MAX_LINE_CHARACTERS:
            raise DataError(
                f"{path}, line {number}: the document is larger than {MAX_DOCUMENT_BYTES:,} bytes. Split it."
            )
        yield text_of(parse_json(line, path, number), key, f"{path}, line {number}")


# ---- Tables ----------------------------------------------------------------------------------------------------------


def columns_named(names: Sequence[str], key: str) -> list[int]:
    """Exactly, or else whatever the case and the spaces around it."""
    exact = [column for column, name in enumerate(names) if name == key]
    return exact or [column for column, name in enumerate(names) if name.strip(' "').lower() == key.lower()]


def as_header(line: str, key: str) -> tuple[str, list[str]] | None:
    """The delimiter and the names, if this line has a cell that is the key."""
    for delimiter in DELIMITERS:
        names = next(csv.reader([line[:100_000].rstrip("\r\n").replace("\0", "")], delimiter=delimiter), [])
        if columns_named(names, key):
            return delimiter if len(names) > 1 else NO_DELIMITER, names
    return None


def table_rows(file: IO[str], path: Path, key: str) -> Iterator[str]:
    """CSV or TSV. The delimiter is the one under which the header has the key."""
    csv.field_size_limit(MAX_DOCUMENT_BYTES)
    above = []
    for line in itertools.islice(file, HEADER_WITHIN):
        above.append(line)
        if header := as_header(line, key):
            break
    else:
        first = checked(next((line for line in above if line.strip()), "")[:1000], f"{path}, line 1")
        names = [name.strip('" ') for name in re.split(f"[{DELIMITERS}]", first.strip()) if name]
        raise DataError(f'{path} has no header with the column "{key}".{other_keys(names)}')
    delimiter, names = header
    column, *others = columns_named(names, key)
    if others:
        raise DataError(f'{path} has two columns "{key}". Rename one.')

    is_spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])  # as in "id, text"
    rows = csv.reader(file, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        place = f"{path}, line {len(above) + rows.line_num + 1}"
        try:
            cells = next(rows, None)
        except csv.Error as error:
            raise DataError(f"{place}: not a valid row ({error}). Quote the cell, and double its quotes.") from None
        if cells is None:
            return
        is_blank = not "".join(cells).strip() and (len(cells) != 1 or len(names) > 1)
        if is_blank or cells == names:  # a header comes again where files were joined
            continue
        if len(cells) <= column or any(cells[len(names) :]):
            raise DataError(f"{place}: {len(cells)} cells under {len(names)} names. Quote cells that hold a delimiter.")
        yield checked(cells[column], place)


def parquet_rows(file: IO[bytes], path: Path, key: str) -> Iterator[str]:
    """Only the text's column is read, a few rows at a time."""
    import pyarrow  # slow to import, and workers never need it
    import pyarrow.parquet

    number = 0
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        columns = [names[column] for column in columns_named(names, key)]
        if len(columns) != 1:
            raise DataError(f'{path} needs one column "{key}".{other_keys(names)}')
        for group in range(table.num_row_groups):
            for batch in table.iter_batches(PARQUET_BATCH_ROWS, [group], columns, use_threads=False):
                for value in batch.column(0).to_pylist():
                    number += 1
                    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
                    if not isinstance(text, str):
                        kind = "null" if text is None else type(text).__name__
                        raise DataError(f'{path}, row {number}: "{key}" is {kind}, and not a string.')
                    yield checked(text, f"{path}, row {number}")
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise DataError(f"{path} is not a whole Parquet file ({error}). Fetch or write it again.") from None


# ---- Text ------------------------------------------------------------------------------------------------------------


def holds_records(text: str, key: str) -> bool:
    """Whether it is JSON that was meant as many documents."""
    if re.match(rf'\s*(\[\s*)?\{{\s*("[^\n]*\s*)?"{re.escape(key)}" *:', text):
        return True
    lines = [line for line in text[:1_000_000].split("\n") if line.strip()][:3]
    try:
        return len(lines) > 1 and all(isinstance(json.loads(line), dict) for line in lines)
    except (ValueError, RecursionError):
        return False


def whole_text(file: IO[str], path: Path, key: str) -> Iterator[str]:
    text = checked(file.read(MAX_DOCUMENT_BYTES + 1), str(path), count_lines=True)
    if "\0" in text:
        raise DataError(f"{path} holds NUL bytes, so it is not UTF-8 text. Convert it, or move it away.")
    if holds_records(text, key):
        raise DataError(f"{path} looks like JSON Lines, but would be read as one document. Name it .jsonl.")
    first_line = text.partition("\n")[0]
    if key in re.split(f"[{DELIMITERS}]", first_line.replace('"', "")) and " " not in first_line and first_line != text:
        raise DataError(f"{path} looks like a table, but would be read as one document. Name it .csv or .tsv.")
    if text.strip():
        yield text.strip("\n")  # editors disagree about the last line break
