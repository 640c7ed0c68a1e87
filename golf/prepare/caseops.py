"""CaseOps: capitals become markers in front of lower case, so that "The" and "the" share their tokens."""

import functools
import re

import numpy as np

TITLE, ALLCAPS, CAPNEXT, ESC = MARKERS = "\ue001\ue002\ue003\ue004"
SPACE_MARK = "\u2581"  # SentencePiece spells a space with it, so a literal one would come back as a space
SPACE_MARK_ALIAS = "_"  # after ESC

# From a word's first capital to its end. The empty group matches when that capital is not the word's first letter.
FROM_FIRST_CAPITAL = re.compile("[A-Z]((?<=[a-z].))?[A-Za-z]*")
OPERATION = re.compile(f"{ESC}(.)|[{TITLE}{CAPNEXT}]([a-z])|{ALLCAPS}([a-z]+)")


@functools.lru_cache(1 << 16)
def mark_capitals(letters: str, inside_word: bool) -> str:
    if not inside_word and len(letters) > 1 and letters.isupper():
        return ALLCAPS + letters.lower()
    return ((CAPNEXT if inside_word else TITLE) + letters[0] + re.sub("(?=[A-Z])", CAPNEXT, letters[1:])).lower()


def encode(text: str, escape_space_mark: bool = False) -> str:
    """The contest's transform. Lossless tokenizers also need the literal U+2581 escaped."""
    for marker in reversed(MARKERS):  # ESC first
        text = text.replace(marker, ESC + marker)
    if escape_space_mark:
        text = text.replace(SPACE_MARK, ESC + SPACE_MARK_ALIAS)
    return FROM_FIRST_CAPITAL.sub(lambda match: mark_capitals(match[0], match[1] is not None), text)


def decode(text: str) -> str:
    """Undo `encode`. A marker that a lossy tokenizer has parted from its letters stays as it is."""

    def undo(match: re.Match[str]) -> str:
        if match[1] is None:
            return (match[2] or match[3]).upper()
        return SPACE_MARK if match[1] == SPACE_MARK_ALIAS else match[1]

    return OPERATION.sub(undo, text)


def original_bytes(encoded: str) -> np.ndarray:
    """For each character of encoded text, the UTF-8 bytes of the original that it stands for."""
    points = np.frombuffer(encoded.encode("utf-32-le"), "<u4")
    sizes = 1 + (points >= 0x80).view(np.int8) + (points >= 0x800) + (points >= 0x10000)
    sizes[(points >= ord(TITLE)) & (points <= ord(ESC))] = 0
    for escape in re.finditer(ESC + ".", encoded):
        sizes[escape.end() - 1] = 3
    return sizes
