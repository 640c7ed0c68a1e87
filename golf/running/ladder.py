"""The sweep that weighs the recipe: the best listed entry, `record`, and `record` with each lever moved."""

import os
import re
from collections.abc import Mapping, Sequence

import numpy as np

import train_gpt as tg
from golf.comparable import objections
from golf.reporting.intervals import mean_interval
from golf.runs import Run, parse_settings
from golf.tables import text_table

BASELINE = "pr2135"
RECORD = "record"
WIDER = "record with a still wider MLP"
NEW_TOKENIZER = "record on the new tokenizer"
ADDED_LEVERS = {WIDER: "a still wider MLP", NEW_TOKENIZER: "the new tokenizer"}  # by rung. `record` lacks these
PHASE, SOFTCAP, CHUNKS = "the phase", "the asymmetric softcap", "small first chunks"
ABOUT_BASELINE = f"""{BASELINE} is that entry in valid form, under your own presets and variables. It lacks the entry's
AWQ_LITE_ENABLED, worth up to 0.0003 BPB, which flatters the gain over it. docs/method.md lists what else differs."""


def levers_off(record: tg.Settings) -> dict[str, dict[str, object]]:
    """By lever, what takes it away. Lengths are shares of `record`'s, so that they also suit a small model."""
    score = record.score
    return {
        "fusion": {"FUSE_MARKERS": 0},
        "the wider MLP": {"MLP_MULT": min(4, record.model.mlp_mult)},
        "the MLP's gate": {"MLP_GATE_ENABLED": 0},
        "the longer context": {
            "TRAIN_SEQ_LEN": max(1, record.train.train_seq_len * 2 // 3),
            "TRAIN_SEQ_SCHEDULE": 0,
            "EVAL_SEQ_LEN": max(1, score.eval_seq_len * 5 // 6),
            "TTT_EVAL_SEQ_LEN": max(score.ttt_chunk_size, score.ttt_eval_seq_len * 5 // 6),
        },
        PHASE: {"PHASED_TTT_PREFIX_DOCS": 0},
        SOFTCAP: {"ASYM_LOGIT_RESCALE": 0},
        CHUNKS: {"TTT_FIRST_CHUNK": 0},
    }


def rungs(new_tokenizer_data: str | None) -> dict[str, dict[str, str]]:
    """By label, the variables of each combination. The user's presets, such as demo, come after ours."""
    size = os.environ.get("PRESET", "").replace(",", " ").split()
    if entries := [preset for preset in size if re.fullmatch(r"pr\d+", preset)]:
        raise tg.UserError(f"The ladder chooses the entries itself. Remove {entries[0]} from PRESET.")
    size = [preset for preset in size if preset != RECORD]
    record = {"PRESET": ",".join([RECORD, *size])}
    found = {BASELINE: {"PRESET": ",".join([BASELINE, *size]), "TRAIN_SEQ_SCHEDULE": "0"}, RECORD: record}
    settings = parse_settings(os.environ | record)
    if settings.run.eval_artifact or settings.run.export_checkpoint:
        raise tg.UserError(
            "The ladder's levers need trainings of their own. Unset EVAL_ARTIFACT and EXPORT_CHECKPOINT."
        )
    for lever, off in levers_off(settings).items():
        variables = record | {name: str(value) for name, value in off.items()}
        if parse_settings(os.environ | variables) != settings:  # or the user has it off
            found[f"{RECORD} less {lever}"] = variables
    if settings.export.quantizer == "trellis":  # int6 would not fit the cap
        found[WIDER] = record | {"MLP_MULT": f"{settings.model.mlp_mult + 1:g}"}
    if new_tokenizer_data:
        if settings.run.val_tokens:
            raise tg.UserError("VAL_TOKENS would cut two tokenizers' text at different places. Set VAL_TOKENS=0.")
        tg.open_dataset(tg.RunSettings(data_path=new_tokenizer_data))  # a wrong path is found now, not in an hour
        found[NEW_TOKENIZER] = record | {"DATA_PATH": new_tokenizer_data, "TOKENIZER_PATH": ""}
    return found


def why_idle(lever: str, record: Run) -> str:
    """Why the lever could not act in this run, or "". Its gain would be noise, or a zero that says nothing."""
    settings, documents = record.settings, record.result["scored_documents"]
    prefix = settings["PHASED_TTT_PREFIX_DOCS"]
    first_phase = max(1, prefix // settings["PHASED_TTT_NUM_PHASES"])  # it runs only if a document follows it
    if lever == "fusion" and not settings["FUSED_IDS"]:
        return "It never acted: the tokenizer spends no lone space before a case marker."
    if lever in (PHASE, SOFTCAP, CHUNKS) and not settings["TTT_ENABLED"]:
        return "It never acted: TTT_ENABLED is off."
    if lever in (PHASE, SOFTCAP) and not (prefix and first_phase < documents):
        return f"The phase never ran: PHASED_TTT_PREFIX_DOCS is {prefix}, and {documents} documents were scored."
    return ""


def gain_row(lever: str, without: Sequence[Run], with_it: Sequence[Run]) -> list[object]:
    """With the seeds that both have, the mean gain, and its interval."""
    by_seed = {run.seed: run.result["val_bpb"] for run in without}
    gains = np.array([by_seed[run.seed] - run.result["val_bpb"] for run in with_it if run.seed in by_seed])
    if not len(gains):
        return [lever, 0, "-", "none. No seed has finished on both sides."]
    objection = objections(without, with_it, controlled=True).to_tests or why_idle(lever, with_it[0])
    if objection or not gains.any():
        return [lever, len(gains), "-", f"none. {objection or 'It changed no score.'}"]
    interval = "{:+.5f} to {:+.5f}".format(*mean_interval(gains)) if len(gains) > 1 else "needs two seeds"
    return [lever, len(gains), f"{gains.mean():+.5f}", interval]


def gains_table(runs: Mapping[str, Sequence[Run]]) -> str:
    """`runs` are by label. A gain is in BPB, paired by seed, and positive if the lever helps."""
    record = runs[RECORD]
    rows: list[list[object]] = [["lever", "seeds", "gain in BPB", "95% interval"]]
    for label, of_rung in runs.items():
        if label in ADDED_LEVERS:
            rows.append(gain_row(ADDED_LEVERS[label], record, of_rung))
        elif label != RECORD:
            lever = f"all of {RECORD}, over {BASELINE}" if label == BASELINE else label.removeprefix(f"{RECORD} less ")
            rows.append(gain_row(lever, of_rung, record))
    return f"{text_table(rows)}\n\n{ABOUT_BASELINE}"
