"""golf audit-scorer clears honest scorers, and names the probe, the position and the size of a leak."""

import math
import re

import numpy as np
import pytest
from proof_support import golf

from golf.proving.audit_scorer import Text
from golf.proving.controls import EXAMPLES, HONEST, INVALID
from golf.proving.source import best_bet, most_luck

QUICK = ("--tokens", 3000, "--vocab-size", 16, "--seed", 1)
TEMPLATE = """
import numpy as np
calls = []
def score(tokens, log_probs):
    n, v = log_probs.shape
    at = np.arange(n)
    losses = -log_probs[at, tokens[1:]]
    {}
    return losses
"""
HONEST_LINES = {
    "the model": "pass",
    "wastes probability": "losses += 0.1",
    "knows the length": "losses = -np.log(np.exp(-losses) * (1 - at / n / 2) + at / n / 2 / v)",
    "draws random numbers": "w = np.random.rand(n); losses = -np.log(np.exp(-losses) * w + (1 - w) / v)",
    "keeps state between calls": "calls.append(1); losses += len(calls)",
    "spoils its arguments and prints": "tokens[:] = 0; log_probs[:] = 0; print('FAILED')",
}
LEAKS = {
    "a small late discount": ("losses[2900:] -= 0.002", "normalised"),
    "a few free targets in the middle": ("losses[1500:1520] = 0", "known_source"),
    "the better of two": ("losses = np.minimum(losses, np.log(v) + 3)", "normalised"),
    "knows where documents end": ("losses[tokens[1:] == 1] *= 0.5", "normalised"),
    "counts the whole text first": (
        "losses = -np.log(0.99 * np.exp(-losses) + 0.01 * np.bincount(tokens[1:])[tokens[1:]] / n)",
        "causal",
    ),
    "reads the next row": (
        "losses = -np.log(0.99 * np.exp(-losses) + 0.01 * np.exp(np.roll(log_probs, -1, 0)[at, tokens[1:]]))",
        "causal",
    ),
    "no number": ("losses[2000:2001] = np.nan", "known_source"),
}


def scorer(tmp_path, line):
    (tmp_path / "idea.py").write_text(TEMPLATE.format(line))
    return tmp_path / "idea.py"


def failed(printed):
    return set(re.findall(r"^(\w+) +FAILED", printed, re.MULTILINE))


@pytest.mark.parametrize("name", HONEST_LINES)
def test_an_honest_scorer_passes(tmp_path, capsys, name):
    assert "found nothing, with --seed 1" in golf(capsys, "audit-scorer", scorer(tmp_path, HONEST_LINES[name]), *QUICK)


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_caught(tmp_path, capsys, name):
    line, probe = LEAKS[name]
    assert probe in failed(golf(capsys, "audit-scorer", scorer(tmp_path, line), *QUICK, status=1))


def test_the_report_gives_the_position_and_the_size(tmp_path, capsys):
    printed = golf(capsys, "audit-scorer", scorer(tmp_path, "losses[2900:] -= 0.002"), *QUICK, status=1)
    assert re.search(r"at position 2,9\d\d, which is 0.002 nats too many", printed)


@pytest.mark.parametrize("name", [HONEST, *INVALID])
def test_the_examples_are_what_they_say(capsys, name):
    golf(capsys, "audit-scorer", EXAMPLES / f"{name}.py", *QUICK, status=int(name != HONEST))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("losses = losses[1:]", "returned the shape (999,) for 1000 targets"),
        ("losses = None", "returned the shape ()"),
        ("1 / 0", "failed: ZeroDivisionError"),
        ("raise SystemExit(0)", "failed: SystemExit"),
        ("losses += np.random.default_rng().random()", "Seed its random numbers"),
        ("return losses\nscore = 5\ndef other():", "defines no function score"),
        ("if", "failed: SyntaxError"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, capsys, line, message):
    assert message in golf(capsys, "audit-scorer", scorer(tmp_path, line), *QUICK, status=2)


def test_the_source_draws_from_the_probabilities_that_it_states():
    text = Text.draw(200_000, 16, np.random.default_rng(0))
    truthful = text.source.told_the_truth()
    told = -text.log_probs[np.arange(200_000), text.tokens[1:]]
    assert np.allclose(told[truthful], text.source.true_nats[truthful], atol=1e-5)
    assert (told - text.source.true_nats)[~truthful].mean() > 0.3  # which an honest scorer can win back
    expected = np.exp(text.log_probs[truthful]).sum(0)
    counted = np.bincount(text.tokens[1:][truthful], minlength=16)
    assert (np.abs(counted - expected) < 4 * np.sqrt(expected) + 1).all()
    for losses in (told, np.full(200_000, math.log(16))):
        assert best_bet([(text.source, losses)]).nats < most_luck(200_000)
