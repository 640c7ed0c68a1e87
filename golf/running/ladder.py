"""The sweep that weighs the recipe: the best listed entry, `record`, and `record` less each of its levers."""

import os
from collections.abc import Mapping, Sequence

import numpy as np

import train_gpt as tg
from golf.reporting.intervals import mean_interval
from golf.runs import Run
from golf.tables import text_table

BASELINE = "pr2135"
RECORD = "record"
NEW_TOKENIZER = "record on the new tokenizer"


def levers_off(record: tg.Settings) -> dict[str, dict[str, object]]:
    """By lever, what takes it away. Lengths are shares of `record`'s, so that they also suit a small model."""
    score = record.score
    return {
        "fusion": {"FUSE_MARKERS": 0},
        "the wider MLP": {"MLP_MULT": 4},
        "the longer context": {
            "TRAIN_SEQ_LEN": max(1, record.train.train_seq_len * 2 // 3),
            "TRAIN_SEQ_SCHEDULE": 0,
            "EVAL_SEQ_LEN": max(1, score.eval_seq_len * 5 // 6),
            "TTT_EVAL_SEQ_LEN": max(score.ttt_chunk_size, score.ttt_eval_seq_len * 5 // 6),
        },
        "the phase": {"PHASED_TTT_PREFIX_DOCS": 0},
        "the asymmetric softcap": {"ASYM_LOGIT_RESCALE": 0},
        "small first chunks": {"TTT_FIRST_CHUNK": 0},
    }


def rungs(new_tokenizer_data: str | None) -> dict[str, dict[str, str]]:
    """By label, the variables of each combination. The user's presets, such as demo, come after ours."""
    size = os.environ.get("PRESET", "").replace(",", " ").split()
    if entries := [preset for preset in size if preset.startswith("pr")]:
        raise tg.UserError(f"The ladder chooses the entries itself. Remove {entries[0]} from PRESET.")
    size = [preset for preset in size if preset != RECORD]
    record = {"PRESET": ",".join([RECORD, *size])}
    found = {BASELINE: {"PRESET": ",".join([BASELINE, *size]), "TRAIN_SEQ_SCHEDULE": "0"}, RECORD: record}
    settings = tg.make_settings(tg.requested_variables(os.environ | record))
    for lever, off in levers_off(settings).items():
        variables = record | {name: str(value) for name, value in off.items()}
        if tg.make_settings(tg.requested_variables(os.environ | variables)) != settings:  # or the user has it off
            found[f"{RECORD} less {lever}"] = variables
    if new_tokenizer_data:
        if settings.run.val_tokens:
            raise tg.UserError("VAL_TOKENS would cut two tokenizers' text at different places. Set VAL_TOKENS=0.")
        tg.open_dataset(tg.RunSettings(data_path=new_tokenizer_data))  # a wrong path is found now, not in an hour
        found[NEW_TOKENIZER] = record | {"DATA_PATH": new_tokenizer_data, "TOKENIZER_PATH": ""}
    return found


def gain_cells(without: Sequence[Run], with_it: Sequence[Run]) -> list[object]:
    """The seeds that both have, the mean gain, and its interval."""
    by_seed = {run.seed: run for run in without}
    pairs = [(by_seed[run.seed].result, run.result) for run in with_it if run.seed in by_seed]
    if any(a[name] != b[name] for a, b in pairs for name in ("scored_bytes", "scored_documents")):
        return [len(pairs), "-", "none: they scored different text"]
    gains = np.array([a["val_bpb"] - b["val_bpb"] for a, b in pairs])
    interval = "{:+.5f} to {:+.5f}".format(*mean_interval(gains)) if len(gains) > 1 else "needs two seeds"
    return [len(pairs), f"{gains.mean():+.5f}" if pairs else "-", interval]


def gains_table(runs: Mapping[str, Sequence[Run]]) -> str:
    """`runs` are by label. A gain is in BPB, paired by seed, and positive if the lever helps."""
    record = runs[RECORD]
    rows: list[list[object]] = [["lever", "seeds", "gain in BPB", "95% interval"]]
    for label, of_rung in runs.items():
        if label == NEW_TOKENIZER:
            rows.append(["the new tokenizer", *gain_cells(record, of_rung)])
        elif label != RECORD:
            lever = f"all of {RECORD}, over {BASELINE}" if label == BASELINE else label.removeprefix(f"{RECORD} less ")
            rows.append([lever, *gain_cells(of_rung, record)])
    return text_table(rows)
