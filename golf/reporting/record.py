"""Write the contest's folder for runs that differ only in their seeds. Every figure comes from their result.json."""

import argparse
import ast
import contextlib
import datetime
import importlib.metadata
import io
import re
import statistics
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import train_gpt as tg
from golf import contest
from golf.comparable import objections
from golf.preparing.recipe import read_recipe
from golf.reporting.baseline import BASELINE_FOLDER, claim
from golf.reporting.privacy import public
from golf.reporting.record_readme import readme, techniques
from golf.reporting.sides import Side, open_side
from golf.reporting.stock import departures
from golf.runs import Run, find_runs
from golf.stored import json_bytes, read_json
from golf.tables import spread

CONTEST_TRACK, OTHER_TRACK = "10min_16mb", "non_record_16mb"
SEED_FIELDS = (
    "val_bpb val_loss scorers prequant_bpb quantized_bpb steps train_seconds eval_seconds model_bytes artifact_bytes "
    "artifact_sha256 within_limits hardware software"
).split()
DATA_FIELDS = (
    "full_validation scored_documents scored_tokens scored_bytes data_sha256 doc_order_hash tokenizer_sha256"
).split()
CHAIN_FIELDS = "train_sha256 text_sha256 tokenizer_lossy altered_documents".split()  # null for earlier releases
PREPARATION = ("prepare_caseops_data.py", "golf/__init__.py", "golf/stored.py", "golf/tables.py", "golf/preparing/*.py")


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
    if len(runs) < contest.LEAST_SEEDS:
        reasons.append(f"The record track needs {contest.LEAST_SEEDS} seeds, and it has {len(runs)}.")
    return reasons or ["It was entered with --non-record."] * non_record


def run_figures(runs: Sequence[Run]) -> dict[str, Any]:
    """The part of submission.json that follows from the results alone. Sizes and times are the worst seed's."""
    first = runs[0].result

    def column(name: str) -> list[Any]:
        return [run.result[name] for run in runs]

    return {
        "val_bpb": statistics.fmean(column("val_bpb")),
        "val_bpb_std": statistics.stdev(column("val_bpb")) if len(runs) > 1 else None,
        "val_loss": statistics.fmean(column("val_loss")),
        "scorer": first["scorer"],
        "bytes_total": max(column("artifact_bytes")),
        "bytes_code": first["code_bytes"],
        "train_seconds": None if None in column("train_seconds") else max(column("train_seconds")),
        "eval_seconds": max(column("eval_seconds")),
        "hardware": "; ".join(dict.fromkeys(column("hardware"))),
        **{name: first[name] for name in ("code_sha256", *DATA_FIELDS)},
        **{name: first.get(name) for name in CHAIN_FIELDS},
        "seeds": [run.seed for run in runs],
        "seed_results": {str(run.seed): {name: run.result[name] for name in SEED_FIELDS} for run in runs},
    }


def describe(runs: Sequence[Run], baseline: Side | None, args: argparse.Namespace) -> dict[str, Any]:
    """The content of submission.json."""
    first, reasons = runs[0], non_record_reasons(runs, args.non_record)
    author = args.author or first.settings.get("SUBMISSION_AUTHOR", "")
    github_id = args.github_id or first.settings.get("SUBMISSION_GITHUB_ID", "")
    if not reasons and not (author and github_id):
        raise tg.UserError("A contest record names its author. Pass --author and --github-id.")

    summary = "; ".join(techniques(first))
    software = first.result["software"]
    return {
        "name": args.name or first.settings.get("PRESET", "record"),
        "author": author,
        "github_id": github_id,
        "date": datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
        "blurb": args.blurb or f"{summary[0].upper()}{summary[1:]}.",
        "technique_summary": summary,
        "track": OTHER_TRACK if reasons else CONTEST_TRACK,
        "non_record_reasons": reasons,
        **run_figures(runs),
        "baseline": claim(runs, baseline, args.baseline_name) if baseline else None,
        "pytorch_version": software["torch"],
        "cuda_version": None if software.get("cuda") == "none" else software.get("cuda"),
        "audited": not any(map(contest.audit_faults, runs)),
        "caveats": first.caveats(),
        "settings": public(first.recipe),  # one that a fork declared may be a path
    }


def requirements(source: bytes, software: Mapping[str, str]) -> str:
    """What the script imports at its top. A run knows only its release of torch, so the others are those found here."""
    modules = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules += [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
    names = sorted({module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"torch"})
    lines = [
        f"# The runs had Python {software['python']} and the attention kernel {software['attention']}.",
        "# FlashAttention-3 is not on PyPI: the README has the line that installs it.",
        f"torch=={software['torch'].partition('+')[0]}",
        "# As installed where this record was written:",
        *(f"{name}=={importlib.metadata.version(name)}" for name in names),
    ]
    return "\n".join(lines) + "\n"


def preparation_tools() -> bytes:
    """A zip file that Python can import from. The tools take the rest from the record's own train_gpt.py."""
    root, content = Path(__file__).parents[2], io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path in sorted(path for pattern in PREPARATION for path in root.glob(pattern)):
            archive.writestr(zipfile.ZipInfo(path.relative_to(root).as_posix()), path.read_bytes())
    return content.getvalue()


def data_files(first: Run, args: argparse.Namespace) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The tokenizer, the recipe and, if asked for, the validation shards; and the recipe itself."""
    files = {}
    with contextlib.suppress(tg.UserError):  # a run from a file needs none
        files["tokenizer.model"] = first.tokenizer_model(args.data, args.tokenizer)
    try:
        dataset = first.dataset(args.data, args.tokenizer)
        first.splits(dataset)
    except tg.UserError as error:
        if args.data or args.validation or (args.tokenizer and not files):
            raise
        print(f"note: The record will lack {'its tokenizer and ' * (not files)}its data recipe. {error}")
        return files, {"command": None}
    recipe = read_recipe(dataset.folder)
    files["data_recipe.json"] = json_bytes(recipe)
    if args.validation:
        shards = {path.name: path.read_bytes() for path in dataset.folder.glob("fineweb_val_*.bin")}
        files |= {f"validation/{name}": content for name, content in shards.items()}
        manifest = {}
        if dataset.manifest:
            manifest = recipe["manifest"] | {
                "files": {name: dataset.manifest["files"][name] for name in sorted(shards)}
            }
        files["validation/manifest.json"] = json_bytes(manifest)
    return files, recipe


def seed_files(run: Run, weights: bool) -> dict[str, bytes]:
    """By their names in the seed's folder."""
    published = Run(run.folder, public(run.result))
    files = {"result.json": json_bytes(published.result)}
    if audit := public(run.audit()):
        if "result_sha256" in audit:
            audit["result_sha256"] = published.result_sha256  # it vouches for the same result, less its paths
        files["audit.json"] = json_bytes(audit)
    if weights:
        files["model.golf"] = run.artifact()
    elif run.find("model.golf"):
        run.artifact()  # checked even when it is left out
    if weights and (path := run.find("documents.npz")):
        files[path.name] = path.read_bytes()
    if weights and (path := run.find("training.json")):
        files[path.name] = json_bytes(public(read_json(path, dict)))
    return files


def baseline_files(baseline: Side) -> dict[str, bytes]:
    """What the gain and its p are worked out from, with the logs for `golf plot`."""
    files = {}
    for run in baseline.runs:
        folder = f"{BASELINE_FOLDER}/seed{run.training_seed}"
        files[f"{folder}/result.json"] = json_bytes(public(run.result))
        if run.find("train.log"):
            files[f"{folder}/train.log"] = public(run.log()).encode()
    return files


def gather_files(runs: Sequence[Run], entry: Mapping[str, Any], args: argparse.Namespace) -> dict[str, bytes]:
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
    files = {name: json_bytes(content) for name, content in reports.items()} | {
        "requirements.txt": requirements(source, first.result["software"]).encode(),
        ".gitattributes": b"train_gpt.py -text\ntrain_gpt.readable.py -text\n",  # git must not change line ends
        "train_gpt.py": code,
        "train_gpt.readable.py": source,
    }
    for run in runs:
        files[f"train_seed{run.seed}.log"] = public(run.log()).encode()
        files |= {f"seed{run.seed}/{name}": content for name, content in seed_files(run, args.weights).items()}
    of_data, recipe = data_files(first, args)
    files |= of_data
    if recipe["command"] and b"\n__all__ = " in source:  # an earlier release's script does not declare what they import
        files["prepare_tools.zip"] = preparation_tools()
    changes = departures(first, args.stock)
    if changes.diff:
        files["train_gpt.diff"] = changes.diff.encode()
    if not changes.reference:
        print("note: No stock script was found, so the README does not say what code is new. Name one with --stock.")
    return files | {"README.md": readme(runs, entry, recipe, files, changes).encode()}


def run(args: argparse.Namespace) -> int:
    if args.baseline_name and not args.baseline:
        raise tg.UserError("--baseline-name only names a baseline. Give one with --baseline.")
    runs = find_runs(args.runs)
    for each in runs:
        each.require_model()
    if objection := objections(runs).to_tests:
        raise tg.UserError(objection)
    baseline = open_side(args.baseline) if args.baseline else None
    entry = describe(runs, baseline, args)
    slug = re.sub(r"\W+", "_", entry["name"]).strip("_")[:60] or "entry"
    folder = args.out or Path("records", f"track_{entry['track']}", f"{entry['date']}_{slug}")
    if folder.exists() and any(folder.iterdir()):
        raise tg.UserError(f"{folder} is not empty. Choose another --name or --out.")
    files = gather_files(runs, entry, args)
    if baseline and entry["baseline"]["test"]:
        files |= baseline_files(baseline)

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
