"""The script is safe to hack on: the manual's examples work in a fork, and a half-made change is named."""

import lzma
import re
import shutil
import subprocess
import sys

import pytest
import torch
from support import (
    ROOT,
    SCRIPT,
    STOP_AFTER_THREE_STEPS,
    cpu_runtime,
    finished_run,
    launch,
    patched_script,
    planned_run,
    run_here,
    settings_for,
)

import train_gpt as tg

QUICK = {"NUM_LAYERS": 1, "NUM_LOOPS": 0, "ITERATIONS": 2, "MIXER_ENABLED": 0, "NGRAM_TILT_ENABLED": 0}
QUICK |= {"TTT_ENABLED": 0, "QUANTIZER": "int6"}


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    """A copy of the project with the examples of docs/developing.md applied."""
    folder, page = tmp_path_factory.mktemp("fork"), (ROOT / "docs" / "developing.md").read_text()
    source = SCRIPT.read_text(encoding="utf-8")
    for diff in re.findall(r"```diff\n(.*?)```", page, re.DOTALL):
        lines = diff.splitlines(keepends=True)
        before, after = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        assert source.count(before) == 1, before
        source = source.replace(before, after)
    (folder / "train_gpt.py").write_text(source, encoding="utf-8")
    scorers = shutil.copytree(ROOT / "golf", folder / "golf") / "optional"
    (scorers / "repeat.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    return folder


@pytest.fixture(scope="module")
def forked_run(fork, data):
    options = {"DATA_PATH": data, "MLP_SLOPE": 0.25, "REPEAT_ENABLED": 1, "BIGRAM_VOCAB_SIZE": 64, "LOOKAHEAD": 0.3}
    return finished_run(fork / "run", script=fork / "train_gpt.py", **options, **QUICK)


def test_the_examples_train_score_and_pass_the_audit(fork, forked_run, data, tmp_path):
    assert forked_run.result["scorer"] == "repeat" and forked_run.result["settings"]["MLP_SLOPE"] == 0.25
    assert forked_run.losses[-1] != run_here(tmp_path, DATA_PATH=data, **QUICK).losses[-1]
    done = subprocess.run([sys.executable, "-m", "golf", "audit", "run"], cwd=fork, capture_output=True, text=True)
    assert done.returncode == 0 and re.search(r"differ from control: repeat [1-9]", done.stdout), (
        done.stdout + done.stderr
    )


def test_the_examples_table_is_obeyed_and_goes_through_the_trellis(fork, data):
    options = QUICK | {"DATA_PATH": data, "BIGRAM_VOCAB_SIZE": 512, "QUANTIZER": "trellis", "BITS_PER_WEIGHT": 4}
    run = finished_run(fork / "bigram", script=fork / "train_gpt.py", **options)
    assert "no_effect:BIGRAM_VOCAB_SIZE" not in run.log and "float16:" not in run.log
    checkpoint = torch.load(run.folder / "checkpoint.pt")
    assert checkpoint["weights"]["bigram_table"].any() and checkpoint["hessians"]["bigram_table:output"].any()
    header = lzma.LZMADecompressor().decompress((run.folder / "model.golf").read_bytes()[44:])
    assert b'"bigram_table:row_steps"' in header
    assert run.result["quantized_bpb"] == pytest.approx(run.result["prequant_bpb"], abs=0.01)


def test_the_examples_look_ahead_acts_and_resumes_exactly(fork, data, tmp_path):
    script = fork / "train_gpt.py"
    options = QUICK | {"DATA_PATH": data, "ITERATIONS": 5, "LOOKAHEAD": 10, "PREQUANT_ONLY": 1}
    whole = finished_run(tmp_path / "whole", script=script, **options)
    launch(patched_script(tmp_path, STOP_AFTER_THREE_STEPS, project=fork), ARTIFACT_DIR=tmp_path / "broken", **options)
    broken = finished_run(tmp_path / "broken", script=script, **options)
    assert "resumed step:3" in broken.log and broken.result["val_bpb"] == whole.result["val_bpb"]
    del options["LOOKAHEAD"]
    assert run_here(tmp_path / "stock", **options).result["val_bpb"] != whole.result["val_bpb"]


@pytest.mark.parametrize(
    ("variable", "name"), [("EVAL_ARTIFACT", "model.golf"), ("EXPORT_CHECKPOINT", "checkpoint.pt")]
)
def test_the_stock_script_refuses_a_forks_model_and_names_the_setting(forked_run, data, tmp_path, variable, name):
    with pytest.raises(tg.UserError, match=r"made with the setting 'MLP_SLOPE'.* Use the script that made it"):
        planned_run(tmp_path, DATA_PATH=data, **{variable: forked_run.folder / name})


@pytest.mark.parametrize(
    ("function", "changed", "part"),
    [
        ("activation", lambda x, config: tg.F.leaky_relu(x, 0.499).square(), "mlp"),
        ("softcap", lambda raw, cap: raw.clamp(-cap, cap), "loss"),
    ],
)
def test_a_kernel_steps_aside_for_a_change_that_rounding_would_hide(monkeypatch, capsys, function, changed, part):
    monkeypatch.setattr(tg, function, changed)
    monkeypatch.setattr(tg, "kernel_mismatch", lambda *arguments: "")
    monkeypatch.setattr(tg, "fast_kernel", lambda part, name: None)
    runtime = cpu_runtime(settings_for())
    runtime.has_tma = True
    tg.choose_kernels(settings_for(), runtime)
    assert runtime.kernel_names == {"attention": "sdpa", "mlp": "triton", "loss": "triton", part: "plain"}
    assert f"kernel_refused:{part}:triton (the model's {function} is not" in capsys.readouterr().out


def test_a_parameter_that_only_scoring_uses_is_named_before_training(data, tmp_path, monkeypatch):
    build, logits = tg.GPT.__init__, tg.GPT.logits

    def with_bias(model, config, *others):
        build(model, config, *others)
        model.logit_bias = tg.filled(0, config.vocab_size)

    monkeypatch.setattr(tg.GPT, "__init__", with_bias)
    monkeypatch.setattr(tg.GPT, "logits", lambda model, *others: logits(model, *others) + model.logit_bias)
    with pytest.raises(tg.UserError, match="Scoring uses logit_bias, but training would give it no gradient"):
        run_here(tmp_path, DATA_PATH=data, **QUICK)
    assert "train_loss" not in (tmp_path / "train.log").read_text()


def test_an_unused_parameter_and_a_stale_gradient_formula_are_logged(monkeypatch, capsys):
    def logged(**variables):
        settings = settings_for(VOCAB_SIZE=50, **variables)
        tg.check_model(settings.model, cpu_runtime(settings))
        return capsys.readouterr().out

    assert [logged(PRESET=f"{preset},smoke") for preset in tg.PRESETS] == [""] * len(tg.PRESETS)
    assert logged(NUM_LAYERS=2, NUM_LOOPS=0).startswith("no_gradient:lane_carry,lane_write ")
    monkeypatch.setattr(tg, "softcap", lambda raw, cap: raw.float().clamp(-cap, cap))
    assert logged().startswith("loss_mismatch")


def without_golf(folder, script):
    """The script alone in a folder, where the name golf finds an empty package."""
    (folder / "golf").mkdir()
    (folder / "golf" / "__init__.py").touch()
    return shutil.copy(script, folder / "train_gpt.py")


def test_an_optional_scorer_is_counted_only_when_used_and_the_packed_script_runs_alone(smoke_run, data, tmp_path):
    options = {"DATA_PATH": data, "EVAL_ARTIFACT": smoke_run.folder / "model.golf", "NGRAM_CACHE": 1} | QUICK
    run = run_here(tmp_path / "run", **options)
    codes = [tg.unpack_script((some.folder / "train_gpt.packed.py").read_bytes()) for some in (smoke_run, run)]
    assert [("class NgramCache" in code, "class PPM" in code) for code in codes] == [(False, False), (True, False)]
    assert not any("def gptq" in code for code in codes)  # the artifact is the trellis's
    assert run.result["code_bytes"] > smoke_run.result["code_bytes"]
    assert run.result["core_sha256"] == run.result["origin"]["training"]["core_sha256"]
    assert (
        tg.pack_script((run.folder / "train_gpt.readable.py").read_bytes()) == tg.counted_script(("cache.py",)).packed
    )

    script = without_golf(tmp_path, run.folder / "train_gpt.packed.py")
    alone = finished_run(tmp_path / "alone", script=script, cwd=tmp_path, **options)
    assert all(alone.result[name] == run.result[name] for name in ("scorers", "code_sha256", "core_sha256"))
    done = launch(script, cwd=tmp_path, PPM_ENABLED=1, **options)
    assert done.returncode == 2 and "made without ppm.py" in done.stderr


def test_the_readable_script_alone_says_which_file_a_scorer_needs(data, tmp_path):
    done = launch(without_golf(tmp_path, SCRIPT), cwd=tmp_path, DATA_PATH=data, PPM_ENABLED=1)
    assert done.returncode == 2 and "needs golf/optional/ppm.py" in done.stderr


def test_a_scorers_file_may_not_redefine_the_scripts_names(monkeypatch):
    monkeypatch.setattr(
        tg, "optional_source", lambda kind: ("idea.py", "import math\ndef softcap(): ...\nclass Idea: ...")
    )
    with pytest.raises(tg.UserError, match=r"idea\.py defines softcap, as train_gpt\.py does"):
        tg.optional("Idea", "idea.py")
