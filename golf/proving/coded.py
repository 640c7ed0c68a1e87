"""The coded file. Encoder and decoder are one walk, and differ only in where the next token comes from."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import constriction
import numpy as np
import torch

import train_gpt as tg
from golf.proving.entry import Entry

MAGIC, FORMAT = b"GPRF", 1
TABLE_TOTAL = 2**28  # finer than the coder's 24 bits
OPEN_WORDS = 4  # an encoder's last words may still change, and a decoder reads as far ahead
TOKENS_A_SENDING = 32


@dataclass(frozen=True)
class Coded:
    tokens: int
    scorer: str
    settings: dict[str, Any]
    needs: dict[str, str | None]  # the SHA-256 of the model, the script and the tokenizer
    arithmetic: dict[str, str]
    tables_sha256: str  # of every table and the token coded with it. It only checks: decoding never reads it
    payload: bytes

    def to_bytes(self) -> bytes:
        header = {name: value for name, value in vars(self).items() if name != "payload"}
        body = json.dumps(header, separators=(",", ":")).encode() + b"\0" + self.payload
        return tg.FILE_HEAD.pack(MAGIC, FORMAT, hashlib.sha256(body).digest()) + body

    @staticmethod
    def from_bytes(content: bytes, name: str) -> Coded:
        if len(content) < tg.FILE_HEAD.size or not content.startswith(MAGIC):
            raise tg.UserError(f"{name} is not a coded file. Use one that golf prove wrote.")
        (_, version, digest), body = tg.FILE_HEAD.unpack_from(content), content[tg.FILE_HEAD.size :]
        if version != FORMAT:
            raise tg.UserError(f"{name} has format {version}: it is damaged, or needs a newer release of golf.")
        if hashlib.sha256(body).digest() != digest:
            raise tg.UserError(f"{name} is damaged: its checksum is wrong. Copy it again.")
        header, _, payload = body.partition(b"\0")
        return Coded(**json.loads(header), payload=payload)


def arithmetic(entry: Entry) -> dict[str, str]:
    """What decides the last bits of a probability."""
    processor = entry.runtime.hardware if entry.runtime.on_gpu else torch.backends.cpu.get_cpu_capability()
    return {"device": entry.runtime.device.type, "processor": processor, "torch": str(torch.__version__)}


@contextlib.contextmanager
def repeatable(on_gpu: bool) -> Iterator[None]:
    """One thread, since threads decide how sums are split; and no GPU kernel that adds in the order of arrival."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read at the process's first product on a GPU
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(on_gpu)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(deterministic)


def code_tokens(
    entry: Entry, scorer: str, count: int, next_token: Callable[[int, Any], int], label: str
) -> tuple[np.ndarray, tg.Losses, str]:
    """The tokens, the losses on them of the scorer and of control, and the hash of the tables."""
    digest, losses = hashlib.sha256(), {name: np.zeros(count) for name in ("control", scorer)}

    def reveal(at: int, nats: tg.Losses) -> int:
        table = np.rint(np.exp(-nats[scorer]) * TABLE_TOTAL)
        if not 0 < table.sum() < np.inf:
            raise tg.RunError(f"At target {at}, {scorer} gives no finite distribution.")
        token = next_token(at, constriction.stream.model.Categorical(table, perfect=False))
        digest.update(table.astype("<u8").tobytes() + struct.pack("<H", token))
        for name in losses:
            losses[name][at] = nats[name][token]
        return token

    with repeatable(entry.runtime.on_gpu):
        return entry.walk(count, reveal, label), losses, digest.hexdigest()


def encode(
    entry: Entry, scorer: str, tokens: np.ndarray, send: Callable[[bytes], None]
) -> tuple[bytes, tg.Losses, str]:
    """The payload of all tokens after the first, which is always BOS; their losses; and the hash of the tables.

    `send` gets the payload piece by piece as it is made, so that a decoder can work alongside.
    """
    encoder = constriction.stream.queue.RangeEncoder()
    sent = bytearray()

    def send_all_but(open_words: int) -> None:
        words = encoder.get_compressed().astype("<u4")
        piece = words[len(sent) // 4 : max(0, len(words) - open_words)].tobytes()
        sent.extend(piece)
        send(piece)

    def next_token(at: int, table: Any) -> int:
        encoder.encode(int(tokens[at + 1]), table)
        if at % TOKENS_A_SENDING == 0:
            send_all_but(OPEN_WORDS)
        return int(tokens[at + 1])

    _, losses, tables_sha256 = code_tokens(entry, scorer, len(tokens) - 1, next_token, "encoding")
    send_all_but(0)
    return bytes(sent), losses, tables_sha256


class ArrivingDecoder:
    """A range decoder of a payload that is still being written. constriction's own must have all its words, so a new
    one is made whenever more are needed, and moved to where the decoded tokens, encoded again, have got to.
    """

    def __init__(self, payload: IO[bytes]) -> None:
        self.payload = payload
        self.words = np.zeros(0, np.uint32)
        self.mirror = constriction.stream.queue.RangeEncoder()
        self.has_ended = False

    def decode(self, table: Any) -> int:
        position, state = self.mirror.pos()
        if len(self.words) < position + OPEN_WORDS and not self.has_ended:
            wanted = 4 * (2 * OPEN_WORDS + position // 64)  # bytes; more as it goes, so that copying stays cheap
            piece = self.payload.read(wanted)
            self.has_ended = len(piece) < wanted
            self.words = np.append(self.words, np.frombuffer(piece, "<u4"))
            self.decoder = constriction.stream.queue.RangeDecoder(self.words)
            self.decoder.seek(position, state)
        token = int(self.decoder.decode(table))
        self.mirror.encode(token, table)
        return token


def decode(entry: Entry, coded: Coded, arriving: IO[bytes] | None = None) -> np.ndarray:
    """The data set's tokens. `arriving` is the payload of an unfinished file, which has no hash of its tables."""
    there, here = coded.arithmetic, arithmetic(entry)
    mismatch = tg.RunError(
        "The decoder's probabilities are not the encoder's, so nothing is decoded. The file was coded with "
        f"{' '.join(there.values())}, and this is {' '.join(here.values())}. Decode it where it was coded; "
        "CUDA_VISIBLE_DEVICES= hides a GPU."
    )
    if there["device"] != here["device"]:
        raise mismatch
    decoder = ArrivingDecoder(arriving or io.BytesIO(coded.payload))

    def next_token(at: int, table: Any) -> int:
        try:
            return decoder.decode(table)
        except (AssertionError, ValueError):  # constriction's word for bits that no token could have given
            raise mismatch from None

    tokens, _, tables_sha256 = code_tokens(entry, coded.scorer, coded.tokens, next_token, "decoding")
    if tables_sha256 != coded.tables_sha256 and not arriving:
        raise mismatch
    return entry.fusion.unfuse(tokens)
