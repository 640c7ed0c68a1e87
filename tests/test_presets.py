"""The other entries' commands run as pasted, with their preset in front."""

import json
import re

import pytest
from support import ROOT, run_here, settings_for

import train_gpt as tg

PR1854 = """
CASEOPS_ENABLED=1 PHASED_TTT_PREFIX_DOCS=2000 PHASED_TTT_NUM_PHASES=3 MATRIX_CLIP_SIGMAS=12.85 ATTN_CLIP_SIGMAS=13.0
MLP_CLIP_SIGMAS=12.0 EMBED_BITS=7 EMBED_CLIP_SIGMAS=15.0 MATRIX_LR=0.026 MIN_LR=0.1 FUSED_CE_ENABLED=1
SPARSE_ATTN_GATE_ENABLED=1 SMEAR_GATE_ENABLED=1 GATE_WINDOW=12 LQER_ENABLED=1 LQER_RANK=4 LQER_TOP_K=3
LQER_FACTOR_BITS=4 LQER_ASYM_ENABLED=1 LQER_ASYM_GROUP=64 TTT_WARM_START_A=1 GPTQ_RESERVE_SECONDS=0.5
GPTQ_CALIBRATION_BATCHES=16 PPM_ENABLED=1 PPM_ORDER=5 PPM_SUBSET_TOKENS=8000000 PPM_LAMBDA_HI=0.9 PPM_LAMBDA_LO=0.05
PPM_CONF_THRESHOLD=0.9 SEED=42"""
PR909 = """
BIGRAM_VOCAB_SIZE=0 VE_DIM=64 GRADQUANT_ENABLED=0 TTT_ENABLED=0 NGRAM_CACHE=1 NGRAM_ORDER=11 NGRAM_MIN_ORDER=2
NGRAM_BUCKETS=4194304 NGRAM_ENTROPY=1 NGRAM_ALPHA=0.40 NGRAM_ENT_BASE=0.05 NGRAM_ENT_RANGE=0.55 HEDGE_ENABLED=1
HEDGE_BETA=2.0"""


def pasted(command):
    return dict(word.split("=") for word in command.split())


def test_pr1854_logs_its_ppm_line_and_its_subset_is_never_the_headline(data, tmp_path):
    variables = pasted(PR1854) | {"PPM_SUBSET_TOKENS": 100, "GPTQ_CALIBRATION_BATCHES": 1}
    assert settings_for(PRESET="pr1854", **pasted(PR1854)).score.headline == "control"
    run = run_here(tmp_path, PRESET="pr1854,smoke", DATA_PATH=data, ITERATIONS=2, **variables)
    scorers = run.result["scorers"]
    assert run.result["scorer"] == "control" and list(scorers) == ["control", "ppm"]
    assert scorers["ppm"]["tokens"] == 100 < scorers["control"]["tokens"] and "subset_tokens:100" in run.log
    size, mix, _, _ = re.search(r"ppm_mix bytes=(\d+) mix_bpb=(\S+) ppm_only=(\S+) nn_only=(\S+)", run.log).groups()
    assert (int(size), float(mix)) == (scorers["ppm"]["bytes"], pytest.approx(scorers["ppm"]["bpb"]))


def test_pr909_slides_its_window_on_the_contests_1024_shards(outside, tmp_path):
    files = {"DATA_PATH": outside / "contest" / "sp1024", "TOKENIZER_PATH": next(outside.glob("contest/*1024*.model"))}
    run = run_here(tmp_path, PRESET="pr909,smoke", ITERATIONS=2, **files, **pasted(PR909))
    assert run.result["scorer"] == "cache" and "no_effect:NGRAM_BUCKETS" in run.log
    assert run.result["scorers"]["control"]["bpb"] != run.result["quantized_bpb"]


PR2135 = """
MATRIX_LR=0.028 QK_GAIN_INIT=5 ASYM_LOGIT_RESCALE=1 GPTQ_CALIBRATION_BATCHES=32 LQER_ASYM_GROUP=32 TTT_LORA_LR=8e-5
TTT_K_LORA=0 TTT_WEIGHT_DECAY=2 TTT_BATCH_SIZE=64 TTT_WARM_START_A=1 PHASED_TTT_PREFIX_DOCS=2500 PHASED_TTT_NUM_PHASES=1
WITHIN_TAU=99 WORD_TAU=99 NGRAM_HINT_PRECOMPUTE_OUTSIDE=0 TTT_LORA_EMA_DECAY=0 TTT_UPDATE_EVERY=1 COMPRESSOR=pergroup
SMEAR_GATE_BOS_FIX=0 DATA_DIR=. CASEOPS_ENABLED=1 AWQ_LITE_ENABLED=1"""


def test_pr2135s_command_changes_nothing_that_acts_and_runs(data, tmp_path):
    preset, command = settings_for(PRESET="pr2135").stored(), settings_for(PRESET="pr2135", **pasted(PR2135)).stored()
    assert {name for name in preset if preset[name] != command[name]} == {"WITHIN_TAU", "WORD_TAU"}
    variables = pasted(PR2135) | {"GPTQ_CALIBRATION_BATCHES": 1, "PHASED_TTT_PREFIX_DOCS": 2}
    run = run_here(tmp_path, PRESET="pr2135,smoke", DATA_PATH=data, ITERATIONS=2, **variables)
    assert run.result["scorer"] == "tilt" and run.result["model_tokens"] == run.result["scored_tokens"]
    assert all(f"no_effect:{name}" in run.log for name in ("SMEAR_GATE_BOS_FIX", "WITHIN_TAU", "DATA_DIR"))


@pytest.mark.parametrize("preset", ["pr2050", "pr1854", "pr909"])
def test_the_entries_presets_mean_what_they_did_in_release_0_2(preset):
    then = json.loads((ROOT / "tests" / "format2" / "presets.json").read_text())[preset]
    now = settings_for(PRESET=preset).stored()
    assert {name: now[name] for name in then} == then | {"TRAIN_SEQ_SCHEDULE": "0"}
    assert not any(now[name] for name in now.keys() - then.keys())  # every later setting is off


def test_int6_on_the_wider_default_is_refused_before_training_and_the_entries_are_not():
    room = 16_000_000 - 76_000
    with pytest.raises(tg.UserError, match=r"takes about 183\d{5}\. .* MLP_MULT=4"):
        tg.check_export(settings_for(PRESET="record", MLP_CLIP_SIGMAS=11.5), None, room)
    for preset in ("pr2135", "pr2050", "pr1854", "pr909"):
        tg.check_export(settings_for(PRESET=preset), None, room)
