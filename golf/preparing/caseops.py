"""CaseOps: capitals become markers in front of lower case, so that "The" and "the" share their tokens."""

import functools
import re
from typing import Any

import numpy as np

TITLE, ALLCAPS, CAPNEXT, ESC = MARKERS = "\ue001\ue002\ue003\ue004"
SPACE_MARK = "\u2581"  # SentencePiece spells a space with it, so a literal one would come back as a space
SPACE_MARK_ALIAS = "_"  # after ESC

# From a word's first capital to its end. The empty group matches when that capital is not the word's first letter.
FROM_FIRST_CAPITAL = re.compile("([A-Z](?:((?<=[a-z].))|)[A-Za-z]*)")
ESCAPED = re.compile(f"{ESC}(?:{SPACE_MARK_ALIAS}|...)".encode())  # a marker has three bytes
# The contest's form never has a space after a marker, so one decoder serves both forms.
OPERATION = re.compile(f"{ESC}(.)|[{TITLE}{CAPNEXT}]( ?[a-z])|{ALLCAPS}( ?[a-z]+)")
MARKER_BEFORE_SPACE = re.compile(f"{ESC}.|([{TITLE}{ALLCAPS}]) (?=[a-z])")


def has_markers(tokenizer: Any) -> bool:
    """Whether a SentencePiece model is meant for CaseOps."""
    return not any(tokenizer.is_unknown(tokenizer.piece_to_id(marker)) for marker in MARKERS)


@functools.lru_cache(1 << 16)
def mark_capitals(letters: str, before: str | None) -> str:
    inside_word = before is not None
    if not inside_word and len(letters) > 1 and letters.isupper():
        return ALLCAPS + letters.lower()
    return ((CAPNEXT if inside_word else TITLE) + letters[0] + re.sub("(?=[A-Z])", CAPNEXT, letters[1:])).lower()


def encode(text: str, escape_space_mark: bool = False) -> str:
    """The contest's transform. Lossless tokenizers also need the literal U+2581 escaped."""
    for marker in reversed(MARKERS):  # ESC first
        text = text.replace(marker, ESC + marker)
    if escape_space_mark:
        text = text.replace(SPACE_MARK, ESC + SPACE_MARK_ALIAS)
    parts = FROM_FIRST_CAPITAL.split(text)  # other text, letters, the empty group, ...; quicker than a callback
    parts[1::3] = map(mark_capitals, parts[1::3], parts[2::3])
    del parts[2::3]
    return "".join(parts)


def markers_first(encoded: str) -> str:
    """Swap each word's marker with the space before it, so that " The" and " the" share the piece " the"."""
    for marker in (TITLE, ALLCAPS):  # a literal one follows ESC, and never a space
        encoded = re.sub(f" {marker}(?=[a-z])", f"{marker} ", encoded)
    return encoded


def spaces_first(encoded: str) -> str:
    """Undo `markers_first`."""
    return MARKER_BEFORE_SPACE.sub(lambda match: f" {match[1]}" if match[1] else match[0], encoded)


def decode(text: str) -> str:
    """Undo `encode` and `markers_first`. A marker that a lossy tokenizer has parted from its letters stays as it is."""

    def undo(match: re.Match[str]) -> str:
        if match[1] is None:
            return (match[2] or match[3]).upper()
        return SPACE_MARK if match[1] == SPACE_MARK_ALIAS else match[1]

    return OPERATION.sub(undo, text)


def original_bytes(encoded: bytes) -> np.ndarray:
    """For each UTF-8 byte of encoded text, the bytes of the original that it stands for."""
    # 0xFE and 0xFF never occur in UTF-8, so they can stand for "counts 3" and "counts nothing".
    encoded = ESCAPED.sub(lambda match: b"\xfe".rjust(len(match[0]), b"\xff"), encoded)
    for marker in (TITLE, ALLCAPS, CAPNEXT):
        encoded = encoded.replace(marker.encode(), b"\xff\xff\xff")
    return np.frombuffer(encoded.translate(b"\1" * 0xFE + b"\3\0"), np.uint8)
