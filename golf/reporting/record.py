"""Write the contest's folder for runs that differ only in their seeds. Every figure comes from their result.json."""

import argparse
import ast
import datetime
import importlib.metadata
import json
import re
import shlex
import statistics
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import train_gpt as tg
from golf import contest
from golf.runs import Run, find_runs, require_repeats
from golf.tables import markdown_table, markdown_text, spread

CONTEST_TRACK, OTHER_TRACK = "10min_16mb", "non_record_16mb"
SEED_FIELDS = (
    "val_bpb val_loss scorers prequant_bpb quantized_bpb steps train_seconds eval_seconds model_bytes artifact_bytes "
    "artifact_sha256 within_limits hardware software"
).split()
DATA_FIELDS = (
    "full_validation scored_documents scored_tokens scored_bytes data_sha256 doc_order_hash tokenizer_sha256"
).split()
CHAIN_FIELDS = "train_sha256 text_sha256 tokenizer_lossy altered_documents".split()  # null for earlier releases


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run, or a folder of runs")
    parser.add_argument("--name", help="the entry's name; default: the preset")
    parser.add_argument("--author", help="default: the runs' SUBMISSION_AUTHOR")
    parser.add_argument("--github-id", help="default: the runs' SUBMISSION_GITHUB_ID")
    parser.add_argument("--out", type=Path, help="the new folder; default: records/track_TRACK/DATE_NAME")
    parser.add_argument("--weights", action="store_true", help="include each run's model.golf")
    parser.add_argument(
        "--non-record",
        action="store_true",
        help="use the non-record track, which takes runs that break a rule and lists what they break",
    )


def non_record_reasons(runs: Sequence[Run], non_record: bool) -> list[str]:
    """Why this is no contest record. A broken rule is refused unless the user asked for the non-record track."""
    faults = [(run, fault) for run in runs for fault in contest.broken_rules(run) + contest.audit_faults(run)]
    if faults and not non_record:
        listing = "".join(f"\n  {run.folder} {fault}" for run, fault in faults)
        raise tg.UserError(f"These cannot be recorded as contest runs:{listing}\nFix that, or pass --non-record.")
    seeds: dict[str, list[str]] = {}
    conditions = [(run, condition) for run in runs for condition in contest.other_conditions(run)]
    for run, reason in conditions + faults:
        seeds.setdefault(reason, []).append(str(run.seed))
    reasons = [
        f"{'Every run' if len(some) == len(runs) else 'Seed ' + ' and '.join(some)} {reason}."
        for reason, some in seeds.items()
    ]
    return reasons or ["It was entered with --non-record."] * non_record


def describe(runs: Sequence[Run], args: argparse.Namespace) -> dict[str, Any]:
    """The content of submission.json. Sizes and times are the worst seed's."""
    first, reasons = runs[0], non_record_reasons(runs, args.non_record)
    author = args.author or first.settings.get("SUBMISSION_AUTHOR", "")
    github_id = args.github_id or first.settings.get("SUBMISSION_GITHUB_ID", "")
    if not reasons and not (author and github_id):
        raise tg.UserError("A contest record names its author. Pass --author and --github-id.")

    def column(name: str) -> list[Any]:
        return [run.result[name] for run in runs]

    return {
        "name": args.name or first.settings.get("PRESET", "record"),
        "author": author,
        "github_id": github_id,
        "date": datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
        "track": OTHER_TRACK if reasons else CONTEST_TRACK,
        "non_record_reasons": reasons,
        "val_bpb": statistics.fmean(column("val_bpb")),
        "val_bpb_std": statistics.stdev(column("val_bpb")) if len(runs) > 1 else None,
        "val_loss": statistics.fmean(column("val_loss")),
        "scorer": first.result["scorer"],
        "bytes_total": max(column("artifact_bytes")),
        "bytes_code": first.result["code_bytes"],
        "train_seconds": None if None in column("train_seconds") else max(column("train_seconds")),
        "eval_seconds": max(column("eval_seconds")),
        "hardware": "; ".join(dict.fromkeys(column("hardware"))),
        "audited": not any(map(contest.audit_faults, runs)),
        **{name: first.result[name] for name in ("code_sha256", *DATA_FIELDS)},
        **{name: first.result.get(name) for name in CHAIN_FIELDS},
        "caveats": first.caveats(),
        "seeds": [run.seed for run in runs],
        "seed_results": {str(run.seed): {name: run.result[name] for name in SEED_FIELDS} for run in runs},
        "settings": first.recipe,
    }


def shell_variables(run: Run, always: Iterable[str] = ()) -> str:
    """The run's settings as a shell prefix. What the preset implies is known only for the installed code."""
    recipe = run.recipe
    chosen = dict(recipe)
    if run.made_by_installed_code:
        needed = {"PRESET", *always}
        while True:  # one setting can imply another, as MLP_CLIP_SIGMAS does QUANTIZER
            chosen = {name: value for name, value in recipe.items() if name in needed}
            requested = tg.requested_variables({name: str(value) for name, value in chosen.items()})
            implied = tg.Settings().variables() | requested
            wrong = {name for name, value in recipe.items() if implied.get(name) != value} - needed
            if not wrong:
                break
            needed |= wrong
    return " ".join(shlex.quote(name) + "=" + shlex.quote(str(value)) for name, value in chosen.items())


def commands(first: Run, seeds: Sequence[int]) -> tuple[str, str]:
    """Indented code blocks that repeat the runs, and that score the first one's model."""
    ranks = re.match(r"\d+", first.result["hardware"])
    start = f"DATA_PATH=$DATA torchrun --standalone --nproc_per_node={ranks[0] if ranks else 1} train_gpt.py"
    variables = shell_variables(first)
    train = f"for SEED in {' '.join(map(str, seeds))}; do\n  SEED=$SEED {variables} \\\n  {start}\ndone"
    # The artifact's own scoring settings would be the defaults, and are another run's if this one started from it.
    overridden = tg.Settings().variables("score") if first.settings.get("EVAL_ARTIFACT") else ()
    variables = shell_variables(first, overridden)
    score = f"EVAL_ARTIFACT=seed{first.seed}/model.golf SEED={first.seed} {variables} \\\n{start}"
    return "    " + "\n    ".join(train.splitlines()), "    " + "\n    ".join(score.splitlines())


def readme(runs: Sequence[Run], entry: Mapping[str, Any], weights: bool) -> str:
    def figure(value: float | None, digits: int) -> str:
        return "-" if value is None else f"{value:,.{digits}f}"

    digits = {"val_bpb": 5, "val_loss": 5, "steps": 0, "train_seconds": 1, "eval_seconds": 1, "artifact_bytes": 0}
    by_seed = [[run.seed, *(figure(run.result[name], n) for name, n in digits.items())] for run in runs]
    by_stage = [[stage, spread([run.stages().get(stage) for run in runs])] for stage in runs[0].stages()]
    reasons = "\n".join(f"- {markdown_text(reason)}" for reason in entry["non_record_reasons"])
    who = " ".join(filter(None, [entry["author"], entry["github_id"] and f"(GitHub: {entry['github_id']})"]))
    train, score = commands(runs[0], entry["seeds"])
    paragraphs = [
        f"# {'Non-record: ' * bool(reasons)}{markdown_text(entry['name'])}",
        reasons and f"**This is not a contest record, and its score does not belong on the leaderboard.**\n\n{reasons}",
        f"**val_bpb {spread([run.result['val_bpb'] for run in runs])}** "
        + (f"(mean and sample deviation of {len(runs)} seeds)" if len(runs) > 1 else "(one seed)")
        + markdown_text(f", with the scorer {entry['scorer']}, on {entry['hardware']}."),
        who and f"By {markdown_text(who)}.",
        "## Results",
        markdown_table([["seed", *digits], *by_seed]),
        markdown_table([["Stage", "BPB"], *by_stage]),
        f"Each run scored {entry['scored_documents']:,} documents: {entry['scored_tokens']:,} tokens, "
        f"{entry['scored_bytes']:,} bytes. " + "Each passed `golf audit`." * entry["audited"],
        markdown_text(" ".join(entry["caveats"])),
        "## Repeating it",
        "Install `requirements.txt`, and set `DATA` to the shards that `eval_data_manifest.json` describes. "
        "Shards without a manifest also need `TOKENIZER_PATH`.",
        train,
        "To score a model without training" + ("" if weights else " (the weights are not in this folder)") + ":",
        score,
        "## Files",
        f"""| File | Content |
|---|---|
| `train_gpt.py` | The counted code, self-extracting: {entry["bytes_code"]:,} bytes. Do not save it from an editor |
| `train_gpt.readable.py` | Its source, which packs to exactly those bytes |
| `submission.json` | The figures, hashes and settings |
| `package_size.json`, `eval_data_manifest.json` | The counted bytes, and the text that was scored |
| `train_seed*.log`, `seed*/` | Each run's log, and its result and audit as they were written |""",
    ]
    return "\n\n".join(paragraph.rstrip() for paragraph in paragraphs if paragraph) + "\n"


def requirements(source: bytes, software: Mapping[str, str]) -> str:
    """What the script imports at its top. A run knows only its release of torch, so the others are those found here."""
    modules = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules += [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
    names = sorted({module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"torch"})
    lines = [f"# The runs had Python {software['python']} and the attention kernel {software['attention']}."]
    lines += [f"torch=={software['torch'].partition('+')[0]}", "# As installed where this record was written:"]
    return "\n".join(lines + [f"{name}=={importlib.metadata.version(name)}" for name in names]) + "\n"


def gather_files(runs: Sequence[Run], entry: Mapping[str, Any], weights: bool) -> dict[str, bytes]:
    first = runs[0]
    source, code = first.source(), first.code()
    sizes = ("model_bytes", "artifact_bytes", "artifact_sha256")
    reports = {
        "submission.json": entry,
        "package_size.json": {
            "limit_bytes": contest.SIZE_CAP,
            "most_bytes": entry["bytes_total"],
            **{name: first.result[name] for name in ("code_bytes", "code_sha256")},
            "seeds": {str(run.seed): {name: run.result[name] for name in sizes} for run in runs},
        },
        "eval_data_manifest.json": {
            name: first.result.get(name) for name in (*DATA_FIELDS, *CHAIN_FIELDS, "leaked_documents", "leaked_share")
        },
    }
    texts = {name: json.dumps(content, indent=2) + "\n" for name, content in reports.items()} | {
        "README.md": readme(runs, entry, weights),
        "requirements.txt": requirements(source, first.result["software"]),
        ".gitattributes": "train_gpt.py binary\ntrain_gpt.readable.py -text\n",  # git must not change line ends
        **{f"train_seed{run.seed}.log": run.log() for run in runs},
        **{f"seed{run.seed}/result.json": json.dumps(run.result, indent=2) + "\n" for run in runs},
    }
    files = {name: text.encode() for name, text in texts.items()}
    files |= {"train_gpt.py": code, "train_gpt.readable.py": source}
    for run in runs:
        if run.audit():
            files[f"seed{run.seed}/audit.json"] = run.path("audit.json").read_bytes()
        if weights or (run.folder / "model.golf").exists():
            artifact = run.artifact()  # checked even when it is left out
            files |= {f"seed{run.seed}/model.golf": artifact} if weights else {}
        if weights and (run.folder / "training.json").exists():
            files[f"seed{run.seed}/training.json"] = run.path("training.json").read_bytes()
    return files


def run(args: argparse.Namespace) -> int:
    runs = find_runs(args.runs)
    require_repeats(runs)
    for each in runs:
        if wrong := each.contradictions():
            raise tg.UserError(
                f"In {each.folder / 'result.json'}, {wrong[0]} does not follow from the nats and the counts. "
                "Use the result.json that the run wrote."
            )
    entry = describe(runs, args)
    slug = re.sub(r"\W+", "_", entry["name"]).strip("_")[:60] or "entry"
    folder = args.out or Path("records", f"track_{entry['track']}", f"{entry['date']}_{slug}")
    if folder.exists() and any(folder.iterdir()):
        raise tg.UserError(f"{folder} is not empty. Choose another --name or --out.")
    files = gather_files(runs, entry, args.weights)

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:  # the folder appears whole
        for name, content in files.items():
            Path(scratch, "new", name).parent.mkdir(exist_ok=True, parents=True)
            Path(scratch, "new", name).write_bytes(content)
        Path(scratch, "new").replace(folder)
    for reason in entry["non_record_reasons"]:
        print(f"non-record: {reason}")
    for caveat in entry["caveats"]:
        print(f"note: {caveat}")
    print(f"Wrote {folder}: track {entry['track']}, val_bpb {spread([run.result['val_bpb'] for run in runs])}")
    return 0
