"""Settings are parsed as people write them, and mistakes are refused by name."""

import ast
import importlib.resources
import re
import subprocess
import sys

import pytest
from support import ROOT, SCRIPT, as_environ, cpu_runtime, launch, settings_for

import train_gpt as tg


@pytest.mark.parametrize(
    ("text", "value"),
    [("1", True), ("true", True), ("True", True), ("YES", True), ("on", True), ("0", False), ("FALSE", False)],
)
def test_usual_spellings_of_true_and_false(text, value):
    settings = settings_for(TTT_ENABLED=text, COMPILE=text)
    assert (settings.score.ttt_enabled, settings.run.compile) == (value, "on" if value else "off")


@pytest.mark.parametrize("text", ["16000000", "16_000_000", "16e6", "16000000.0", " 16000000\r"])
def test_usual_spellings_of_a_whole_number(text):
    assert repr(settings_for(SUBMISSION_SIZE_CAP=text).run.submission_size_cap) == "16000000"


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("MATRX_LR", "0.02", "Did you mean MATRIX_LR"),
        ("TRAIN_BATCH_TOKEN", "524288", "Did you mean TRAIN_BATCH_TOKENS"),
        ("VAL_TOKEN", "9", "Did you mean VAL_TOKENS"),
        ("TRITON_KERNEL", "0", "Did you mean TRITON_KERNELS"),
        ("MATRX_LR", "0,02", "Did you mean MATRIX_LR"),
        ("SEEDS", "42", "Did you mean SEED"),
        ("max_wallclock", "60", "Did you mean MAX_WALLCLOCK_SECONDS"),
        ("MAX_TRAIN_SHARDS", "2", "other data would be read"),
        ("DATASET", "sp1024", "other data would be read"),
        ("NUM_LAYER", "9", "Did you mean NUM_LAYERS"),
        ("SEDE", "1", "Did you mean SEED"),
        ("seed", "1", "Did you mean SEED"),
        ("TTT_ENABLE", "false", "Did you mean TTT_ENABLED"),
        ("TTT_LR", "1e-4", "Did you mean TTT_LORA_LR"),
        ("MAX_WALLCLOCK_SECS", "60", "Did you mean MAX_WALLCLOCK_SECONDS"),
        ("MAX_WALLCLOCK", "60", "Did you mean MAX_WALLCLOCK_SECONDS"),
        ("EMBED_LR", "0.1", "Did you mean TIED_EMBED_LR"),
        ("MUON_WEIGHT_DECAY", "0.04", "Did you mean MUON_WD"),
        ("PHASED_TTT_ENABLED", "1", "Did you mean PHASED_TTT_PREFIX_DOCS"),
        ("TTT_GRAD_CLIP", "1.0", r"TTT_GRAD_CLIP is not a setting\. Unset it"),
        ("TRAIN_FILES", "other/*.bin", "other data would be read"),
        ("MEMORY_GB", "1e300", "from 0 to 1000000"),
        ("ITERATIONS", "1e300", "whole number"),
        ("SUBMISSION_AUTHOR", "Ren\udce9", "not UTF-8"),
        ("BIGRAM_VOCAB_SIZE", "2048", "something this entry lacks"),
        ("FUSED_CE_ENABLED", "0", "something this entry lacks"),
        ("TTT_ENABLED", "maybe", "neither true nor false"),
        ("ITERATIONS", "1.5", "whole number of 1 or more"),
        ("MATRIX_LR", "nan", "number of 0 or more"),
        ("MATRIX_LR", "0,02", "number of 0 or more"),
        ("MATRIX_BITS", "9", "from 2 to 8"),
        ("SCORER", "best", "control, tilt, hedge"),
        ("PRESET", "smoke,recrod", "record, pr2135"),
        ("VE_LAYERS", "7;8", "joined by commas"),
        ("TRAIN_SEQ_SCHEDULE", "1024", "tokens@until"),
        ("TRAIN_SEQ_SCHEDULE", "64@0.5,128@0.2", "must move forward"),
        ("TRAIN_SEQ_SCHEDULE", "64@10,128@70", "from 0 to 1"),
        ("NGRAM_ENT_RANGE", "0.95", "below 1"),
        ("NUM_HEADS", "3", "MODEL_DIM=32 NUM_HEADS=3"),
        ("NUM_LAYERS", "4", "LOOP_END=5 NUM_LAYERS=4"),
    ],
)
def test_a_mistake_is_refused_with_advice(name, text, advice):
    with pytest.raises(tg.UserError, match=advice):
        settings_for(**{name: text})


def test_other_programs_variables_are_left_alone():
    foreign = {"MODEL_DIR": "/opt/model", "NUM_THREADS": "8", "SEEDS": "1 2 3", "GITHUB_RUN_ID": "7", "COMPILER": "gcc"}
    assert settings_for(**foreign, FUSED_CE_ENABLED=1, BIGRAM_VOCAB_SIZE=0, MATRIX_LR="") == settings_for()


def test_all_mistakes_are_named_in_one_launch_and_no_unknown_value_is():
    with pytest.raises(tg.UserError) as refusal:
        settings_for(MATRX_LR=0.1, TTT_EPOCHS="hunter2", MIN_LR=7)
    names = ("MATRX_LR", "TTT_EPOCHS", "MIN_LR")
    assert all(name in str(refusal.value) for name in names) and "hunter2" not in str(refusal.value)


def logged(capsys, **variables):
    environ = as_environ(variables)
    settings = tg.make_settings(tg.requested_variables(environ))
    tg.log_idle_variables(environ, settings, cpu_runtime(settings))
    return settings, "".join(capsys.readouterr())


def test_every_variable_of_merged_records_is_obeyed_refused_or_named(outside, capsys):
    lines = (outside / "entry_variables.txt").read_text().splitlines()
    for name, text in (line.split("=", 1) for line in lines if not line.startswith("#")):
        try:
            settings, log = logged(capsys, **{name: text})
        except tg.UserError as refusal:
            assert name in str(refusal)
        else:
            assert name in log or name in (*tg.DECLARED, "CASEOPS_ENABLED") or settings.run.data_path == text


def test_a_switch_that_nobody_has_heard_of_is_named_without_its_value(capsys):
    machine = {"SLURM_JOB_ID": 7, "NCCL_DEBUG": "INFO", "AWS_SECRET_KEY": "hunter2", "COLAB_GPU": 1, "SLURM_SEED": 3}
    _, log = logged(capsys, FROBNICATE="hunter2", RESUME_FROM="a/b.pt", **machine)
    assert log == "not_settings:FROBNICATE,RESUME_FROM (these variables are ignored)\n"


def test_other_entries_names_for_the_data_are_obeyed(capsys):
    assert settings_for(DATA_DIR="volume/data").run.data_path == "volume/data"
    assert settings_for(DATASETS_DIR="a/b", DATA_DIR="a").run.data_path == "a/b"
    settings, log = logged(capsys, DATA_DIR="a", DATA_ROOT="c", DATA_PATH="b")
    assert settings.run.data_path == "b" and log.startswith("no_effect:DATA_DIR") and "DATA_ROOT" in log


@pytest.mark.parametrize(
    ("idle", "switch"),
    [
        ({"HEDGE_ENABLED": 1}, {"NGRAM_CACHE": 1}),
        ({"EVAL_STRIDE": 64}, {"TTT_ENABLED": 0}),
        ({"TTT_WARM_START_A": 1, "PHASED_TTT_PREFIX_DOCS": 0}, {"PHASED_TTT_PREFIX_DOCS": 9}),
        ({"SWA_EVERY": 9}, {"SWA_ENABLED": 1}),
        ({"LQER_RANK": 2, "QUANTIZER": "trellis"}, {"QUANTIZER": "int6"}),
        ({"NGRAM_ENT_BASE": 0.1}, {"NGRAM_CACHE": 1}),
    ],
)
def test_a_setting_that_cannot_act_is_named(capsys, idle, switch):
    assert logged(capsys, **idle)[1].startswith(f"no_effect:{next(iter(idle))} (it needs {next(iter(switch))}")
    assert logged(capsys, **idle | switch)[1] == ""


@pytest.mark.parametrize(("text", "message"), [("8", "no launcher"), ("many", "whole number"), ("", "no shards")])
def test_a_stray_world_size_gets_one_line(tmp_path, text, message):
    done = launch(cwd=tmp_path, WORLD_SIZE=text, LOCAL_WORLD_SIZE="")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and message in line


def test_later_presets_win_and_variables_win_over_all():
    joined = settings_for(PRESET="pr2050,smoke", MODEL_DIM=64)
    assert (joined.train.matrix_lr, joined.train.iterations, joined.model.model_dim) == (0.026, 8, 64)
    assert settings_for(PRESET="smoke,demo").model.model_dim == settings_for(PRESET="demo").model.model_dim
    assert settings_for(PRESET="record") == tg.Settings()
    assert settings_for(PRESET="pr2050,record").stored() == tg.Settings().stored()


def test_the_headline_scorer_must_be_enabled():
    assert settings_for().score.headline == "mixer"
    assert settings_for(PRESET="pr2050").score.headline == settings_for(MIXER_ENABLED=0).score.headline == "hedge"
    assert settings_for(NGRAM_TILT_ENABLED=0, MIXER_ENABLED=0).score.headline == "control"
    with pytest.raises(tg.UserError, match="NGRAM_TILT_ENABLED"):
        settings_for(NGRAM_TILT_ENABLED=0, SCORER="tilt")


@pytest.mark.parametrize(
    ("variables", "files"),
    [
        ({"PRESET": "record"}, ()),
        ({"PRESET": "demo"}, ()),
        ({"PRESET": "pr2050"}, ("int6.py", "word_hints.py")),
        ({"PRESET": "pr2050", "NGRAM_TILT_ENABLED": 0}, ("int6.py",)),
        ({"NGRAM_SCOPE": "document"}, ("document_mixer.py",)),
        ({"NGRAM_SCOPE": "document", "MIXER_ENABLED": 0, "COMPILE": "on"}, ("banded_attention.py",)),
    ],
)
def test_a_run_counts_the_optional_files_that_it_uses(variables, files):
    assert settings_for(**variables).optional_files == files


def test_swa_that_would_never_sample_is_refused():
    with pytest.raises(tg.UserError, match="SWA_ENABLED needs MIN_LR"):
        settings_for(SWA_ENABLED=1, MIN_LR=0.2)


def test_help_lists_every_setting():
    done = launch(arguments=["--help"])
    assert done.returncode == 0
    assert [name for name in tg.DECLARED if f"  {name}=" not in done.stdout] == []


def test_import_has_no_side_effects(tmp_path):
    program = f"""
import os, sys, torch
sys.path.insert(0, {str(ROOT)!r})
sys.modules.update(triton=None, flash_attn_interface=None, golf=None)
os.environ["MATRX_LR"] = "nonsense"
state = lambda: (torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_float32_matmul_precision())
before = state()
import train_gpt
assert state() == before and not torch.distributed.is_initialized()
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr, list(tmp_path.iterdir())) == (0, "", "", [])


def test_the_code_needs_nothing_newer_than_python_3_10():
    versions = importlib.resources.files("mypy").joinpath("typeshed/stdlib/VERSIONS").read_text()
    too_new = {module for module, minor in re.findall(r"^([\w.]+): 3\.(\d+)-", versions, re.M) if int(minor) > 10}
    too_new.remove("compression")  # imported only on 3.14, and as its backport before that
    assert "tomllib" in too_new
    for path in (SCRIPT, ROOT / "prepare_caseops_data.py", *ROOT.glob("golf/**/*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"), feature_version=(3, 10))))
        imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        assert not imported & too_new, path


def test_help_parts_every_default_from_its_description():
    for name, field in tg.DECLARED.items():
        assert f"\n  {name}={field.default} " in tg.help_text()
