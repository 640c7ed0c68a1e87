"""Preparing the same documents from Parquet and JSON Lines: the ratio of speeds, and memory at ten times the size."""

import json
import multiprocessing
import tempfile
from pathlib import Path

from common import read_texts, report, text_parser
from preparation import whole_command


def write_inputs(paths: list[Path], scratch: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    texts = read_texts(paths)
    (scratch / "once.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    for name, repeats in (("once", 1), ("tenfold", 10)):
        table = pyarrow.table({"text": texts * repeats})
        pyarrow.parquet.write_table(table, scratch / f"{name}.parquet", row_group_size=1000)  # as FineWeb's


def main() -> None:
    args = text_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # In another process, since a child's peak memory starts from its parent's.
        writer = multiprocessing.Process(target=write_inputs, args=(args.train, scratch))
        writer.start()
        writer.join()

        def prepare(file: str) -> tuple[float, float]:
            return whole_command([scratch / file], args.sp, 1, scratch / "out")

        rounds = [(prepare("once.jsonl"), prepare("once.parquet")) for _ in range(2)]
        json_seconds, _ = min(of_json for of_json, _ in rounds)
        seconds, memory = min(of_parquet for _, of_parquet in rounds)
        _, tenfold_memory = prepare("tenfold.parquet")
    report({"speed_share": json_seconds / seconds, "peak_gb": memory, "tenfold_memory_ratio": tenfold_memory / memory})


if __name__ == "__main__":
    main()
