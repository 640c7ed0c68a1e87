"""The self-extracting script is the readable one: the same instructions, on the same lines."""

import dis
import random
import subprocess
import sys
import types

import pytest
from support import SCRIPT, launch

import train_gpt as tg

AWKWARD = r'''"""A docstring."""
import dataclasses, inspect
total, a = 100, 7


@dataclasses.dataclass
class Point:
    """Only its fields matter."""

    across: int = 1

    def scaled(self, factor: "int" = 2) -> (
        int
    ):
        product = self.across * factor  # it's a "comment"
        return product


def empty() -> None:
    """Nothing
    but a docstring."""


def shadows(*items: int, **options: str) -> list:
    squares = [total * total for total in items]
    café, width = "é # no comment", 4
    pair = "" "x", 'a  b', """ two
      lines """, "\"#", "\\"
    count = 0

    def bump(step: int) -> int:
        nonlocal count
        inner = count = count + step + len(squares)
        return inner

    class Local:
        field = squares

    try:
        error = None
        import math as library
        raise ValueError(library.pi)
    except ValueError as error:
        caught = str(error)
    match options:
        case {"key": found, **others}:
            matched = found, others
    if (size := len(café)) and 1 if items else 2:
      count += size + a
    return [squares, total, f"{café!r:>{width}} {pair[0]}", pair, bump(step=2), count, Local.field, caught, matched]


def annotated(count: int) -> int:
    return count


@(lambda function: function.__annotations__)
def read_by_decorator(count: int) -> str: ...


result = shadows(1, 2, key="k", other="o"), Point(across=3).scaled(factor=5), empty(), read_by_decorator
'''

KERNELS = """
from __future__ import annotations
import numba, triton, triton.language as tl

@numba.njit
def total(count: int) -> int:
    running = 0
    for number in range(count):
        running += number
    return running

def double(source, BLOCK: tl.constexpr):
    "Made a kernel later, as when Triton is optional."
    offsets = tl.arange(0, BLOCK)
    tl.store(source + offsets, 2 * tl.load(source + offsets))

kernel = triton.jit(double)
print(total(5), [parameter.is_constexpr for parameter in kernel.params], kernel.parse().body[0].name)
"""


def unpack(packed):
    space = {}
    exec(packed.rpartition(b"exec(")[0], space)
    return space["s"]


def instructions(code):
    """Every operation with its line and argument. Variables are numbered, so two that merged would show."""
    variables, listed = {}, []
    for step in dis.get_instructions(code):
        if step.opcode in dis.haslocal + dis.hasfree:
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            listed.append((step.opname, [variables.setdefault(name, len(variables)) for name in names]))
        elif step.opcode in dis.hasname or (step.opcode in dis.hasconst and isinstance(step.argval, str | float)):
            listed.append((step.opname, step.argval))
    return listed


def functions(code):
    """The innermost functions, whose instructions hold no annotations and no order of captured variables."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [found for part in inner for found in functions(part)] if inner else [code] * bool(code.co_flags & 1)


def test_the_packed_script_has_the_same_instructions_on_the_same_lines():
    source = SCRIPT.read_bytes()
    packed = tg.pack_script(source)
    before, after = (functions(compile(text, "script", "exec")) for text in (source, unpack(packed)))
    assert len(before) > 100
    for readable, short in zip(before, after, strict=True):
        assert (readable.co_name, readable.co_firstlineno) == (short.co_name, short.co_firstlineno)
        assert instructions(readable) == instructions(short)
    assert len(packed) < len(source) / 4
    assert tg.pack_script(packed) == packed


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_awkward_code_keeps_its_meaning_however_it_was_saved(saved):
    readable, short, packed = {}, {}, tg.pack_script(saved(AWKWARD))
    exec(AWKWARD, readable)
    exec(packed, short)
    assert short["result"] == readable["result"]
    assert packed == tg.pack_script(AWKWARD.encode())
    assert not short["annotated"].__annotations__ and short["empty"].__doc__ is None
    assert "product" not in short["s"] and 'comment"' not in short["s"].replace("no comment", "")


def test_any_compressed_bytes_survive_the_literal(monkeypatch):
    rng = random.Random(0)
    for _ in range(300):
        payload = bytes(rng.choices(b"\0\r\n\\'\"078xN\x1a\x0c\x85\xff", k=rng.randrange(12)))
        monkeypatch.setattr(tg, "bz2", types.SimpleNamespace(compress=lambda _, payload=payload: payload))
        packed = tg.pack_script(b"").replace(b"bz2.decompress(", b"(").replace(b".decode()", b"")
        assert unpack(packed) == payload


def test_numba_and_triton_find_their_source(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "packed.py").write_bytes(tg.pack_script(KERNELS.encode()))
    done = subprocess.run([sys.executable, tmp_path / "packed.py"], capture_output=True, text=True)
    assert done.stdout == "10 [False, True] double\n", done.stderr


def test_the_packed_script_prints_the_same_help(tmp_path):
    (tmp_path / "train_gpt.py").write_bytes(tg.pack_script(SCRIPT.read_bytes()))
    assert launch(tmp_path / "train_gpt.py", arguments=["--help"]).stdout == tg.help_text() + "\n"
