"""The self-extracting script is the readable one: the same program, on the same lines."""

import ast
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


class Meaning(ast.NodeTransformer):
    """Leaves all that can decide what a program does: no docstrings, and only the annotations that are read."""

    def generic_visit(self, node):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            node.body = node.body[1:] or [ast.Pass(lineno=node.body[0].lineno)]
        if isinstance(node, ast.FunctionDef) and not node.decorator_list:
            node.returns = None
            for argument in (part for part in ast.walk(node.args) if isinstance(part, ast.arg)):
                if "constexpr" not in ast.dump(argument):
                    argument.annotation = None
        return super().generic_visit(node)


def meaning(text):
    """Every node of the program with each statement's line, and the globals and attributes that each scope names.

    A function's variables are numbered by their first use, so two that merged would show.
    """
    tree = Meaning().visit(ast.parse(text))
    for top in tree.body:
        for function in top.body if isinstance(top, ast.ClassDef) else [top]:
            if isinstance(function, ast.FunctionDef):
                nodes = list(ast.walk(function))
                numbers = {node.arg: node.arg for node in nodes if isinstance(node, ast.arg)}
                for name in (node for node in nodes if isinstance(node, ast.Name)):
                    name.id = numbers.setdefault(name.id, str(len(numbers)))
    lines = [node.lineno for node in ast.walk(tree) if isinstance(node, ast.stmt)]
    return [ast.dump(top) for top in tree.body], lines, outside_names(compile(text, "script", "exec"))


def outside_names(code):
    inner = [outside_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return code.co_name, [name for name in code.co_names if name != "__doc__"], inner


def test_the_packed_script_is_the_same_program_on_the_same_lines():
    source = tg.counted_script(tuple(tg.SCORER_SWITCHES)).readable
    packed = tg.pack_script(source)
    expected = meaning(source)
    assert meaning(unpack(packed)) == expected and b"class PPM(" in source
    assert len(packed) < len(source) / 3
    assert tg.pack_script(packed) == packed
    for right, wrong in (("+1", "*7"), ("=9", "=8"), ("min(", "max(")):
        assert meaning(wrong.join(unpack(packed).rsplit(right, 1))) != expected


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_awkward_code_keeps_its_meaning_however_it_was_saved(saved):
    readable, short, packed = {}, {}, tg.pack_script(saved(AWKWARD))
    exec(AWKWARD, readable)
    exec(packed, short)
    assert short["result"] == readable["result"]
    assert packed == tg.pack_script(AWKWARD.encode())
    assert not short["annotated"].__annotations__ and short["empty"].__doc__ is None
    assert "product" not in short["s"] and 'comment"' not in short["s"].replace("no comment", "")


def test_the_packed_script_is_ascii_and_survives_an_editor():
    packed = tg.pack_script(AWKWARD.encode())
    assert packed.isascii() and tg.unpack_script(packed) == unpack(packed.replace(b"\n", b"\r\n"))


def test_numba_and_triton_find_their_source(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "packed.py").write_bytes(tg.pack_script(KERNELS.encode()))
    done = subprocess.run([sys.executable, tmp_path / "packed.py"], capture_output=True, text=True)
    assert done.stdout == "10 [False, True] double\n", done.stderr


def test_the_packed_script_prints_the_same_help(tmp_path):
    (tmp_path / "train_gpt.py").write_bytes(tg.pack_script(SCRIPT.read_bytes()))
    assert launch(tmp_path / "train_gpt.py", arguments=["--help"]).stdout == tg.help_text() + "\n"
