"""The options of each `golf` command. They stand apart from the commands so that --help need not wait for torch."""

import argparse
import secrets
from pathlib import Path

RESCORED_TARGETS = 100_000  # by an audit
CONTROL_TARGETS = 20_000
BLACK_BOX_TARGETS, BLACK_BOX_VOCAB_SIZE = 50_000, 64  # a sum over all targets takes V calls


def positive(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)


def seed_number(text: str) -> int:
    return 0 if text == "0" else positive(text)


def document_numbers(text: str) -> list[int]:
    if not all(word.strip().isdecimal() for word in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text} is not a list such as 0,7")
    return list(dict.fromkeys(map(int, text.split(","))))


def add_run_arguments(parser: argparse.ArgumentParser, of_record: str = "a seed's in a record") -> None:
    parser.add_argument("run", metavar="RUN", help=f"a run's folder, or {of_record}; its script is executed")
    add_data_arguments(parser)


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="DIR", help="the run's data, if it has moved (default: its DATA_PATH)")
    parser.add_argument("--tokenizer", metavar="FILE", help="likewise (default: its TOKENIZER_PATH, or the data's own)")


def add_seed_argument(parser: argparse.ArgumentParser) -> None:
    fresh = 1 + secrets.randbelow(10**9)  # so that no leak can be placed where the probes never look
    parser.add_argument("--seed", metavar="N", type=seed_number, default=fresh, help="default: a fresh one")


def add_nproc_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=int, help="processes of each run; default: one for each GPU, or 1")


def preflight(parser: argparse.ArgumentParser) -> None:
    add_nproc_argument(parser)


def sweep(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "grid", nargs="*", metavar="KEY=a,b", help=r"a setting and its values; \, is a comma in a value"
    )
    parser.add_argument(
        "--ladder",
        nargs="?",
        const="",
        metavar="DIR",
        help="instead of a grid: pr2135, record, record less each lever and, with DIR, record on that re-encoded data",
    )
    parser.add_argument("--seeds", default="42,0,1234", help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("runs", "sweep"), help="default: %(default)s")
    add_nproc_argument(parser)
    parser.add_argument(
        "--keep-going", action="store_true", help="on GPUs, run the other seeds of a combination that broke a limit"
    )


def compare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A[:SCORER]", help="the baseline")
    parser.add_argument("b", metavar="B[:SCORER]", help="the challenger")


def prove(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--tokens", metavar="N", type=positive, default=2000, help="code the first N targets (2000)")
    parser.add_argument("--scorer", metavar="NAME", help="default: the run's headline")
    parser.add_argument("--out", metavar="FILE", type=Path, help="the coded file (default: RUN/proof.bin)")


def decode(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("coded", metavar="FILE", type=Path, help="the coded file")
    parser.add_argument("--model", metavar="FILE", type=Path, help="default: model.golf beside the coded file")
    parser.add_argument("--script", metavar="FILE", type=Path, help="default: train_gpt.packed.py beside it")
    parser.add_argument("--tokenizer", metavar="FILE", type=Path, help="default: tokenizer.model beside it")
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="gets the tokens, as uint16")
    parser.add_argument("--text", metavar="FILE", type=Path, help="gets the documents, as JSON Lines")
    parser.add_argument("--arriving", action="store_true", help=argparse.SUPPRESS)  # the payload, on standard input


def audit(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, of_record="a record, or one seed's folder in it")
    add_seed_argument(parser)
    parser.add_argument("--controls", action="store_true", help="audit three invalid scorers instead, which must fail")
    parser.add_argument(
        "--tokens",
        metavar="N",
        type=positive,
        help=f"targets that the model scores again ({RESCORED_TARGETS}; for the controls' gains, {CONTROL_TARGETS})",
    )


def audit_scorer(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="the scorer")
    parser.add_argument(
        "--tokens", metavar="N", type=positive, default=BLACK_BOX_TARGETS, help="of a text (%(default)s)"
    )
    parser.add_argument("--vocab-size", metavar="V", type=positive, default=BLACK_BOX_VOCAB_SIZE, help="(%(default)s)")
    add_seed_argument(parser)


def record(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run, or a folder of runs")
    parser.add_argument("--name", help="the entry's name; default: the preset")
    parser.add_argument("--author", help="default: the runs' SUBMISSION_AUTHOR")
    parser.add_argument("--github-id", help="default: the runs' SUBMISSION_GITHUB_ID")
    parser.add_argument("--out", type=Path, help="the new folder; default: records/track_TRACK/DATE_NAME")
    parser.add_argument("--weights", action="store_true", help="include each run's model, so that it can be audited")
    parser.add_argument("--validation", action="store_true", help="include the validation shards, and so their text")
    parser.add_argument("--blurb", help="a sentence or two for submission.json; default: one on the method")
    parser.add_argument("--baseline", metavar="SIDE", help="state the gain over this; all that golf compare takes")
    parser.add_argument("--baseline-name", metavar="TEXT", help="what the README calls it, since it shows no path")
    parser.add_argument(
        "--stock",
        metavar="FILE|REVISION",
        help="the script before your changes; default: as of the last commit that changed CHANGELOG.md",
    )
    add_data_arguments(parser)
    parser.add_argument(
        "--non-record",
        action="store_true",
        help="use the non-record track, which takes runs that break a rule and lists what they break",
    )


def inspect(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--out", metavar="FILE", type=Path, help="default: RUN/inspect.html")
    parser.add_argument(
        "--tokens", metavar="N", type=positive, default=30_000, help="score the first N targets again (%(default)s)"
    )
    parser.add_argument(
        "--documents",
        metavar="I,J",
        type=document_numbers,
        help="to show token by token, from 0; all before them are scored again (default: three of the first)",
    )


def sample(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add_seed_argument(parser)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the start of the document")
    parser.add_argument("--tokens", metavar="N", type=positive, default=200, help="most to generate (%(default)s)")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token (%(default)s)")


def plot(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a run, a folder of runs, a contest log or a folder of logs"
    )
    parser.add_argument("--out", type=Path, default=Path("plot.png"), help=".png, .svg or .pdf; default: %(default)s")


def track(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run, or a folder in which runs start")
    parser.add_argument("--out", type=Path, default=Path("runs", "tracked"), help="default: %(default)s")
    parser.add_argument("--wandb", metavar="PROJECT", help="send to this W&B project instead of TensorBoard's files")
    parser.add_argument("--once", action="store_true", help="convert what there is, and exit")
    parser.add_argument(
        "--wait",
        type=float,
        default=60,
        metavar="SECONDS",
        help="for another run to start in a folder whose runs have finished; default: %(default)s",
    )
