"""The manual's commands, those of them that cannot run here, and a scratch checkout in which the others run, tiny."""

import gzip
import os
import re
import shutil
import signal
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
from support import ROOT, story_documents, write_jsonl

import train_gpt as tg

# By a pattern that the command matches from its start, after its variables.
CANNOT_RUN = {
    r"make (install|lint|test|check-cuda|simulate|test-cuda)\b|\.ci/run": "CI itself runs it",
    r"\.venv-cuda/bin/python -m check_cuda\b": "It needs torch's CUDA build, and CI runs it through make",
    r"pip install |source \.venv/": "It changes the environment that the tests run in",
    r"python prepare_caseops_data\.py --download ": "It needs the Hub's data sets; test_download.py serves stand-ins",
    r"python benchmarks/gpu_check\.py": "It needs a GPU; test_gpu_check.py rehearses it",
    r"python -c .import flash_attn|TRAIN_BATCH_TOKENS=98304 ": "It needs a GPU",
}
# Variables win over every preset, so these shrink a command that names one.
TINY = dict(re.findall(r"(\w+)=(\S+)", tg.PRESETS["smoke"]))
TINY |= {"NUM_LAYERS": 2, "LOOP_START": 1, "LOOP_END": 1, "NUM_LOOPS": 1, "PARALLEL_START_LAYER": 1, "ITERATIONS": 2}
TINY |= {"MIN_STEPS": 0, "VAL_DOCS": 3, "VAL_TOKENS": 0, "QUANTIZER": "int6", "MIXER_ENABLED": 0}
TINY |= {"TORCH_COMPILE_DISABLE": 1, "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": ""}
PLACEHOLDERS = {r"\bRUN\b(\.\.\.)?": "runs/a", r"\$RUNS\b": "runs/entry/*-*"}
# By the path that the manual names, the file that is copied there when a command reads it and none has made it.
STAND_INS = {
    **dict.fromkeys(("data/demo", "data/web"), "data"),
    **dict.fromkeys(("runs/a", "runs/web", "runs/entry"), "run"),
    **{name: name for name in ("docs.parquet", "train.jsonl.gz", "val.jsonl")},
    "idea.py": ROOT / "golf" / "examples" / "honest_cache.py",
}
PROGRAMS = {"python": "", "python3": "", "golf": "-m golf", "torchrun": "-m torch.distributed.run"}

VARIABLES = r"(?:\w+=\S* )*"
# In prose, a program without arguments is only a name, and so is `golf audit`.
WHOLE_COMMAND = re.compile(rf"{VARIABLES}((\S+/)?(python3?|torchrun|make|pip) .+|golf \S+ .+|\.ci/run)")
BLOCK_OR_SPAN = re.compile(r"^ *```(\w*)\n(.*?)^ *```|`([^`]+)`", re.DOTALL | re.MULTILINE)


def block_commands(block):
    joined = re.sub(r"\\\n|(?<=\|\||&&)\n", " ", re.sub(r"(?m)(^|\s)#.*", "", block))
    loops_or_lines = re.findall(r"(?ms)^ *(for .*?\bdone$|[^\n]+)", joined)
    return [re.sub(r" +", " ", text).strip() for text in loops_or_lines if text.strip()]


def commands_in(page):
    """In order. `a && b` is two commands, so that one of them does not excuse the other."""
    found = []
    for language, block, span in BLOCK_OR_SPAN.findall(page):
        if span and WHOLE_COMMAND.fullmatch(line := " ".join(span.split())):
            found.append(line)
        elif language in ("", "sh", "bash", "shell"):
            found += block_commands(block)
    return [part for line in found for part in ([line] if line.startswith("for ") else line.split(" && "))]


def substituted(command, table):
    for pattern, replacement in table.items():
        command = re.sub(pattern, replacement, command)
    return command


def excuses(command):
    return [pattern for pattern in CANNOT_RUN if re.match(f"{VARIABLES}(?:{pattern})", command)]


def benchmark_of(command):
    found = re.search(r"python3? benchmarks/(\w+)\.py", command)
    return found and found[1]


PAGES = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
WRITTEN = [(name, command) for name, page in PAGES.items() for command in commands_in(page)]
# Each command once, with the first page that has it.
RUNNABLE = {}
for name, command in WRITTEN:
    if not excuses(command):
        RUNNABLE.setdefault(substituted(command, PLACEHOLDERS), name)


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if source.is_dir() else shutil.copy2)(source, target)


class Checkout:
    """A copy of the project after `make install`, with a tiny data set in the place of the contest's."""

    def __init__(self, home):
        self.home, self.folder = home, home / "checkout"
        documents = story_documents(400)
        long = [" ".join(documents[start : start + 6]) for start in range(200, 218, 6)]  # for the public model's rows
        write_jsonl(home / "val.jsonl", [*documents[:3], long[0]])
        train = write_jsonl(home / "train.jsonl", [*documents[3:200], *long[1:]])
        (home / "train.jsonl.gz").write_bytes(gzip.compress(train.read_bytes()))
        pyarrow.parquet.write_table(pyarrow.table({"text": documents}), home / "docs.parquet")
        self.environ = {name: text for name, text in os.environ.items() if name not in tg.DECLARED} | TINY
        self.environ |= {"PATH": f"{self.folder}/.venv/bin:{os.environ['PATH']}", "PYTHONPATH": self.folder}
        tokenizer = home / "data" / "datasets" / "own_text" / "tokenizer.model"
        self.environ |= {"TRAIN": train, "MORE": "", "VAL": home / "val.jsonl", "SP": tokenizer}
        self.install()
        self.run("python prepare_caseops_data.py --docs $TRAIN --val $VAL --vocab-size 400 --workers 1 --out ../data")
        self.reset().run("ARTIFACT_DIR=../run python train_gpt.py")

    def install(self):
        """Always at one path and with the files' own times, since numba's cache goes by both."""
        shutil.rmtree(self.folder, ignore_errors=True)
        for name in ("golf", "benchmarks", "check_cuda", "records", "Makefile", "pyproject.toml", "requirements.txt"):
            copy(ROOT / name, self.folder / name)
        for script in ROOT.glob("*.py"):
            copy(script, self.folder / script.name)
        programs = self.folder / ".venv" / "bin"
        programs.mkdir(parents=True)
        for name, module in PROGRAMS.items():
            (programs / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {module} "$@"\n')
            (programs / name).chmod(0o755)
        (programs.parent / "installed").touch()

    def reset(self):
        self.install()
        copy(self.home / "data", self.folder / "data")
        return self

    def run(self, command, **variables):
        """Its standard output. It must exit with 0."""
        for name, source in STAND_INS.items():
            target = self.folder / name
            if re.search(rf"(?<!--out)[ =]{re.escape(name)}(?![\w.-])", command) and not target.exists():
                copy(self.home / source, target)
        environ = {name: str(value) for name, value in (self.environ | variables).items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        shell = ["bash", "-euo", "pipefail", "-c", command]
        with subprocess.Popen(shell, cwd=self.folder, env=environ, start_new_session=True, **pipes) as process:
            try:
                output, errors = process.communicate(timeout=900)
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == 0, f"{command}\nexited with {process.returncode}:\n{output}{errors}"
        return output


SHARED = pytest.StashKey()


@pytest.fixture
def checkout(request, tmp_path_factory):
    """As new for each test. The stand-ins are made once, however many files import this."""
    stash = request.session.stash
    if SHARED not in stash:
        stash[SHARED] = Checkout(tmp_path_factory.mktemp("manual"))
    return stash[SHARED].reset()
