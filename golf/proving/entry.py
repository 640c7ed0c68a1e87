"""The code that a run counted, loaded as a module with its model, and driven through its Evaluator."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from tqdm import tqdm

import train_gpt as tg

Reveal = Callable[[int, tg.Losses], int]  # from a position and every scorer's losses [V] to the token that follows


@functools.cache
def load_script(code: bytes) -> Any:
    """Execute a script as a module, which stops short of its main."""
    script = ModuleType(f"train_gpt_{tg.sha256(code)[:16]}")
    sys.modules[script.__name__] = script  # dataclasses and numba look a module up by its name
    exec(compile(code, "train_gpt.packed.py", "exec", dont_inherit=True), vars(script))
    return script


class Entry:
    """A script with its artifact. It scores in float32 with the references, so that rounding cannot hide a fault.

    The methods' `changes` are settings, by variable name.
    """

    def __init__(self, script: Any, artifact: bytes, variables: Mapping[str, Any], spellings: Sequence[bytes]) -> None:
        self.script = script
        self.spellings = spellings
        self.extra_scorers: dict[str, Callable[[Any], Any]] = {}  # each is made from a ScorerSetup
        with self.reporting_errors():
            self.metadata, _, weights = script.decode_artifact(artifact)
            self.variables = {**self.metadata.settings, **variables, "DTYPE": "float32", "COMPILE": "off"}
            self.settings = script.make_settings(self.variables)
            if self.reads_spellings() and not spellings:
                raise tg.UserError("This scorer needs the tokenizer. Name its .model file with --tokenizer.")
            self.runtime = script.Runtime(self.settings.run, script.Runtime.connect())
            self.model = script.load_model(self.metadata, weights, self.runtime)

    @contextlib.contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """The script has exception classes of its own, which golf would take for a crash."""
        try:
            yield
        except self.script.RunError as error:
            kind = tg.UserError if isinstance(error, self.script.UserError) else tg.RunError
            raise kind(str(error)) from None

    def reads_spellings(self) -> bool:
        return self.script.reads_spellings(self.settings.score)

    def evaluator(self, model: Any = None, inspector: tg.Inspector | None = None, **changes: Any) -> Any:
        """A new one for each pass, since a pass leaves adapted weights behind."""
        settings = self.script.make_settings(self.variables | changes)
        arguments = (model or self.model, self.metadata.looped, settings, self.runtime, self.spellings)
        return self.script.Evaluator(*arguments, extra_scorers=self.extra_scorers, inspector=inspector)

    def split(self, tokens: np.ndarray) -> Any:
        return self.script.Split(tokens.astype(np.uint16), np.ones(len(tokens) - 1, np.uint16))

    def evaluate(
        self, tokens: np.ndarray, model: Any = None, inspector: tg.Inspector | None = None, **changes: Any
    ) -> tg.Losses:
        """The ordinary batched evaluation."""
        with self.reporting_errors():
            return self.evaluator(model, inspector, **changes).evaluate(self.split(tokens))

    def walk(
        self, count: int, reveal: Reveal, label: str, inspector: tg.Inspector | None = None, **changes: Any
    ) -> np.ndarray:
        """The tokens [count + 1] that `reveal` gives, each only once its distributions are complete."""
        with self.reporting_errors():
            stream = self.evaluator(None, inspector, **changes).stepwise(count)
            for position in tqdm(range(count), label, leave=False, disable=None):
                stream.reveal(reveal(position, stream.offer()))
            return stream.tokens
