"""Find the input files, unpack them, and hand each to the reader of its kind."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import zstandard

from golf.preparing import DataError, containers

SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx", "_success")
READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), containers.json_documents),
    **dict.fromkeys((".csv", ".tsv"), containers.table_rows),
}
PARQUET_MAGIC = b"PAR1"
# By how a file starts, once unpacked: what it is, and the way on.
UNREADABLE = {
    b"version https://git-lfs": "is a git-LFS pointer, and not the file itself. Run `git lfs pull`",
    b"PK\x03\x04": "is a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV in UTF-8",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV in UTF-8",
    b"%PDF-": "is a PDF. Extract its text first",
    b"\x1f\x8b": "is compressed. End its name with .gz",
    b"\x28\xb5\x2f\xfd": "is compressed. End its name with .zst",
    b"\xfd7zXZ": "is compressed. End its name with .xz",
    b"BZh91AY": "is compressed. End its name with .bz2",
    **dict.fromkeys((b"ARROW1", b"\xff\xff\xff\xff"), "is an Arrow file. Save it as Parquet"),
    **dict.fromkeys((b"\xff\xfe", b"\xfe\xff"), "is in UTF-16. Save it as UTF-8"),
}


def is_input(path: Path) -> bool:
    """Not hidden, not the system's, and not a data set, such as the one that is being made."""
    is_dataset = path.is_dir() and any(path.glob("fineweb_*.bin"))
    return not (path.name.startswith(".") or path.name.lower() in SYSTEM_FILES or is_dataset)


def list_files(paths: Sequence[Path]) -> list[Path]:
    """The files named, and the visible files below the folders named, in order of their paths."""
    files = []
    for path in paths:
        if path.is_dir():
            files += list_files(sorted(filter(is_input, path.iterdir())))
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
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda raw: io.BufferedReader(ZstdReader(raw)),
}


def read_file(raw: Any, path: Path, text_key: str) -> Iterator[str]:
    unpack = None if raw.peek(4).startswith(PARQUET_MAGIC) else UNPACKERS.get(path.suffix.lower())
    stream = unpack(raw) if unpack else raw
    suffix = (Path(path.stem) if unpack else path).suffix.lower()
    head = stream.peek(32)
    for signature, trouble in UNREADABLE.items():
        if head.startswith(signature):
            raise DataError(f"{path} {trouble}.")
    if suffix == ".parquet" or (head.startswith(PARQUET_MAGIC) and not head[4:5].decode("latin-1").isprintable()):
        yield from containers.parquet_rows(stream, path, text_key)
        return
    reader = READERS.get(suffix, containers.whole_text)
    newline = "" if reader is containers.table_rows else None  # a cell keeps its own line breaks
    yield from reader(io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline), path, text_key)


def read_documents(
    files: Sequence[Path], advance: Callable[[int], object] = lambda size: None, text_key: str = "text"
) -> Iterator[str]:
    """`advance` is told of the bytes read from disk, and `text_key` names the key or the column."""
    for path in files:
        with path.open("rb") as raw:
            reported = 0
            try:
                for text in read_file(raw, path, text_key):
                    advance(max(0, raw.tell() - reported))
                    reported = max(reported, raw.tell())
                    yield text
            except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
                raise DataError(f"{path} is damaged or cut short ({error}). Fetch or compress it again.") from None
