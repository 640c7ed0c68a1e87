"""Fetch the contest's hosted data sets, and check every file against the host's listing."""

import os
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub

from golf.prepare import DataError
from golf.prepare.dataset import CONTEST_DATASET, file_sha256, replacing, shard_tokens, write_manifest
from golf.prepare.tokenizer import Tokenizer


class Hosted(NamedTuple):
    repository: str
    folder: str
    tokenizer: str


HOSTED = {
    "caseops": Hosted(
        "romeerp/parameter-golf-caseops-v1", CONTEST_DATASET, "fineweb_8192_bpe_lossless_caps_caseops_v1_reserved.model"
    ),
    "sp1024": Hosted("willdepueoai/parameter-golf", "fineweb10B_sp1024", "fineweb_1024_bpe.model"),
}
DEFAULT_TRAIN_SHARDS = 80  # 8 billion tokens; a record run reads about half


def unreachable(hosted: Hosted, error: Exception) -> DataError:
    cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
    return DataError(f"Cannot fetch from {hosted.repository} ({cause}). Run the same command again to resume.")


def list_folder(hosted: Hosted, folder: str) -> dict[str, Any]:
    """The host's files by name. A snapshot would not do: offline, it returns whatever happens to be on disk."""
    try:
        entries = list(huggingface_hub.HfApi().list_repo_tree(hosted.repository, folder, repo_type="dataset"))
    except Exception as error:  # the classes differ with the HTTP library under each release of the client
        raise unreachable(hosted, error) from None
    return {entry.path.rpartition("/")[2]: entry for entry in entries}


def fetch(hosted: Hosted, entry: Any, downloads: Path) -> Path:
    try:
        path = Path(
            huggingface_hub.hf_hub_download(hosted.repository, entry.path, repo_type="dataset", local_dir=downloads)
        )
    except Exception as error:
        raise unreachable(hosted, error) from None
    whole = path.stat().st_size == entry.size and (path.suffix != ".bin" or shard_tokens(path) is not None)
    if not whole or (entry.lfs and file_sha256(path) != entry.lfs.sha256):
        path.unlink()
        raise DataError(f"{entry.path} is damaged, and has been removed. Run the same command again to fetch it anew.")
    return path


def download_tokenizer(name: str, out: Path, tokenizers: Path) -> Path:
    hosted = HOSTED[name]
    entry = list_folder(hosted, "datasets/tokenizers").get(hosted.tokenizer)
    if entry is None:
        raise DataError(f"{hosted.repository} no longer holds {hosted.tokenizer}.")
    source = fetch(hosted, entry, out / "downloads" / name)
    tokenizers.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copyfile(source, tokenizers / f"{hosted.tokenizer}.partial")).replace(
        tokenizers / hosted.tokenizer
    )


def choose_shards(hosted: Hosted, listing: dict[str, Any], train_shards: int | None, sidecars: bool) -> list[str]:
    def count(kind: str) -> int:
        return sum(bool(re.fullmatch(rf"fineweb_{kind}_\d+\.bin", name)) for name in listing)

    if train_shards is None:
        train_shards = min(DEFAULT_TRAIN_SHARDS, max(1, count("train")))
    elif train_shards > count("train"):
        raise DataError(f"--train-shards {train_shards} is more than the {count('train')} in {hosted.repository}.")
    validation = max(1, count("val"), count("val_bytes"))
    wanted = {"val": validation, "val_bytes": validation * sidecars, "train": train_shards}
    names = [f"fineweb_{kind}_{index:06d}.bin" for kind, number in wanted.items() for index in range(number)]
    for name in (name for name in names if name not in listing):
        raise DataError(f"{hosted.repository} does not hold {name}, so the data set would be incomplete.")
    return names


def download_dataset(name: str, out: Path, tokenizers: Path, train_shards: int | None) -> tuple[Path, dict[str, Any]]:
    """Files stay in OUT/downloads, where a later download finds them, and are hard-linked into the data set."""
    hosted, folder = HOSTED[name], out / "datasets" / HOSTED[name].folder
    tokenizer = Tokenizer(download_tokenizer(name, out, tokenizers).read_bytes(), hosted.tokenizer)
    listing = list_folder(hosted, f"datasets/datasets/{hosted.folder}")
    with replacing(folder, hosted.repository) as staging:
        totals = {"train": 0, "val": 0, "val_bytes": 0}
        for shard in choose_shards(hosted, listing, train_shards, tokenizer.uses_caseops):
            source = fetch(hosted, listing[shard], out / "downloads" / name)
            totals[shard.removeprefix("fineweb_").rpartition("_")[0]] += shard_tokens(source) or 0
            try:
                os.link(source, staging / shard)
            except OSError:  # some cloud volumes have no hard links
                shutil.copyfile(source, staging / shard)
        counts = {kind: {"tokens": totals[kind]} for kind in ("train", "val")}
        return folder, write_manifest(staging, tokenizer, {"source": hosted.repository, "split": "hosted", **counts})
