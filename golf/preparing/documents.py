"""Stream documents out of JSON Lines files, text files and folders of either."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import zstandard

from golf.preparing import DataError

MAX_DOCUMENT_BYTES = 16_000_000  # several long books; the tokenizer needs about a hundred times this in memory
MAX_LINE_CHARACTERS = 7 * MAX_DOCUMENT_BYTES  # JSON may spend six characters on a byte
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")
BOM = "\ufeff"

decode_json = json.JSONDecoder(object_pairs_hook=tuple).decode  # pairs, so that a repeated key shows


def list_files(paths: Sequence[Path]) -> list[Path]:
    """The files named, and the visible files below the folders named, in order of their paths."""
    files = []
    for path in paths:
        if path.is_dir():
            visible = [item for item in path.iterdir() if item.name[0] != "." and item.name.lower() not in SYSTEM_FILES]
            files += list_files(sorted(visible))
        elif path.is_file():
            files.append(path)
        else:
            trouble = (
                "is a pipe or a device, and the input is read more than once" if path.exists() else "does not exist"
            )
            raise DataError(f"{path} {trouble}. Name a file or a folder.")
    return files


class ZstdReader(io.RawIOBase):
    """Zstandard frames in a row. The library's own reader ends silently where a file was cut short."""

    def __init__(self, raw: IO[bytes]) -> None:
        self.blocks, self.pending = self.decompress(raw), memoryview(b"")

    @staticmethod
    def decompress(raw: IO[bytes]) -> Iterator[bytes]:
        frame, unread = None, b""
        while unread := unread or raw.read(4096):  # small, since 4 bytes may stand for 128 KB
            frame = frame or zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
            yield frame.decompress(unread)
            frame, unread = (None, frame.unused_data) if frame.eof else (frame, b"")
        if frame:
            raise EOFError("the file ends inside a frame")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.pending = self.pending or memoryview(next(filter(None, self.blocks), b""))
        size = min(len(buffer), len(self.pending))
        buffer[:size], self.pending = self.pending[:size], self.pending[size:]
        return size


UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".zst": lambda raw: io.BufferedReader(ZstdReader(raw)),
}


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


def parse_line(line: str, place: str) -> str:
    if len(line) >= MAX_LINE_CHARACTERS:
        raise DataError(f"{place}: the document is larger than {MAX_DOCUMENT_BYTES:,} bytes. Split it.")
    try:
        value = decode_json(line)
    except (ValueError, RecursionError) as error:
        checked(line[:1000], place)
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
        raise DataError(f'{place}: not valid JSON ({cause}). Write one {{"text": "..."}} on each line.') from None
    texts = [item for key, item in value if key == "text"] if isinstance(value, tuple) else [value]
    if len(texts) != 1 or not isinstance(texts[0], str):
        raise DataError(f'{place}: expected a string, or an object with one "text" that is a string.')
    return checked(texts[0], place)


def json_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
        line = line.removeprefix(BOM)  # on any line, since files get concatenated
        if line and not line.isspace():
            yield parse_line(line, f"{path}, line {number}")


def whole_text(file: IO[str], path: Path) -> Iterator[str]:
    text = checked(file.read(MAX_DOCUMENT_BYTES + 1).removeprefix(BOM), str(path), count_lines=True)
    if "\0" in text:
        raise DataError(f"{path} holds NUL bytes, so it is not UTF-8 text. Convert it, or move it away.")
    if re.match(r'\s*\{.*"text" *:', text):
        raise DataError(f"{path} looks like JSON Lines, but would be read as one document. Name it .jsonl.")
    if text.strip():
        yield text.strip("\n")  # editors disagree about the last line break


def read_documents(files: Sequence[Path], advance: Callable[[int], object] = lambda size: None) -> Iterator[str]:
    """Each JSON line, or each whole text file, is a document. `advance` is told of the bytes read from disk."""
    for path in files:
        unpack = UNPACKERS.get(path.suffix.lower())
        parse = json_lines if (Path(path.stem) if unpack else path).suffix.lower() in JSON_SUFFIXES else whole_text
        with path.open("rb") as raw:
            file, reported = io.TextIOWrapper(unpack(raw) if unpack else raw, "utf-8", "surrogateescape"), 0
            try:
                for text in parse(file, path):
                    advance(raw.tell() - reported)
                    reported = raw.tell()
                    yield text
            except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
                raise DataError(f"{path} is damaged or cut short ({error}). Fetch or compress it again.") from None
