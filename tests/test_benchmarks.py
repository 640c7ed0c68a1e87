"""Every benchmark runs by the manual's own commands, at a tiny size, and ends with its figures."""

import json
import re

import huggingface_hub.constants
import pytest
from manual import RUNNABLE, benchmark_of, excuses
from manual import checkout as checkout
from support import ROOT

GPT2 = "distilbert/distilgpt2"
# By script and subcommand, what shrinks it beyond the tiny model and text. These options come last, and so win.
OPTIONS = {
    "case_markers.py": "--seeds 42 0 --only official marker_first",
    "commands.py": "--against . --sizes tiny --only typo",
    "contest_size.py schedule": "--draws 1",
    "contest_size.py scorers": "--tokens 3000",
    "fingerprint.py": "",
    "quantization.py": "--gpt2-layers 1 --gpt2-calibration-docs 1 --gpt2-docs 1 --bits 3.06 --vocab-size 400 --docs 2",
    "scale_model.py": "--vocab-size 400 --docs 3",
    "scoring.py entries": "--docs 2",
    "scoring.py mixer": f"--model {GPT2} --tokens 300",
    "speed.py": "--docs 2 --rounds 1",
}
VARIABLES = {"fingerprint.py": {"VE_LAYERS": 1}, "contest_size.py scorers": {"MIXER_ENABLED": 1, "PPM_ENABLED": 1}}
VARIABLES["scale_model.py"] = {"QUANTIZER": "", "ITERATIONS": 20}  # each arm's own quantiser, and a cap that binds
COMMANDS = [command for command in RUNNABLE if benchmark_of(command)]


def name_of(command):
    return re.search(r"benchmarks/(\w+\.py( [a-z]+(?!\S))?)", command)[1]


def test_every_benchmark_has_a_size_and_a_command_in_the_manual():
    names = set()
    for path in ROOT.glob("benchmarks/*.py"):
        source = path.read_text()
        if "__main__" in source and not excuses(f"python benchmarks/{path.name}"):
            subcommands = re.findall(r'add_parser\("(\w+)"', source)
            names |= {f"{path.name} {subcommand}" for subcommand in subcommands} or {path.name}
    assert names == set(OPTIONS) == set(map(name_of, COMMANDS))


def fetch_gpt2():
    pytest.importorskip("transformers", reason="transformers, of the extra `bench`, is not installed")
    try:
        huggingface_hub.hf_hub_download(GPT2, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{GPT2} cannot be downloaded: {error}")


@pytest.mark.parametrize("command", COMMANDS, ids=name_of)
def test_it_runs_and_ends_with_its_figures(checkout, command):
    name = name_of(command)
    if name == "scoring.py mixer" or "distilgpt2" in command:
        fetch_gpt2()
    caches = {"XDG_CACHE_HOME": checkout.home / "cache", "HF_HOME": huggingface_hub.constants.HF_HOME}
    output = checkout.run(f"{command} {OPTIONS[name]}", **caches, **VARIABLES.get(name, {}))
    figures = json.loads(output.splitlines()[-1])
    assert set(figures) > {"cpu"}
    if name == "commands.py":
        assert set(figures) == {"cpu", "tiny_typo_first", "tiny_typo"} and figures["tiny_typo"]["ratio"] > 0
    if name == "speed.py":  # a race with a baseline that has become another model would mean nothing
        assert figures["looped_baseline_last_loss"] == pytest.approx(figures["looped_ours_last_loss"], rel=1e-3)
        assert figures["ttt_exact"]["gain_share"] == pytest.approx(1, abs=0.01)
    if name == "scoring.py mixer":  # the gains are the real mixer's only if its inputs are
        assert figures["shortcut_error"] < 0.05
    if name == "scale_model.py":
        assert 0.99 < figures["record"]["model_bytes"] / figures["pr2135"]["model_bytes"] <= 1
        gain = figures["pr2135_final"][0] - figures["record_final"][0]
        assert figures["gain_over_pr2135_final"][0] == pytest.approx(gain, abs=2e-5)
    if "distilgpt2" in command:
        assert 0 < figures["kl_ratio"] < 1
