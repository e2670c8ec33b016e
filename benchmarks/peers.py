"""The filtered export in other tools: python -m benchmarks.peers NAME MIRROR OUT"""

import gzip
import json
import sys
from collections.abc import Iterator
from pathlib import Path

SCALARS = {
    "rps_doc_word_count": (50, 100_000),
    "rps_doc_mean_word_length": (3, 10),
    "rps_doc_symbol_to_word_ratio": (0, 0.1),
    "rps_doc_frac_chars_top_2gram": (0, 0.2),
}
BULLETS, LINES = "rps_lines_start_with_bulletpoint", "ccnet_nlines"


def shards(mirror: Path) -> Iterator[tuple[str, Path, Path, Path]]:
    for path in sorted(mirror.glob("documents/*/*/*.json.gz")):
        tag = "/".join(path.parts[-3:]).removesuffix(".json.gz")
        signals = mirror / f"quality_signals/{tag}.signals.json.gz"
        yield tag, path, signals, mirror / f"duplicates/{tag}.duplicates.parquet"


def one_at_a_time(tag: str, documents: Path, signals: Path, duplicates: Path) -> Iterator[tuple]:
    import pyarrow.parquet as pq

    repeats = frozenset(pq.read_table(duplicates, columns=["doc_id"]).column(0).to_pylist())
    with gzip.open(documents) as left, gzip.open(signals) as right:
        for row, lines in enumerate(zip(left, right, strict=True)):
            document, line = map(json.loads, lines)
            name = f"{tag}.json.gz/{row}"
            yield name, document, {**line["quality_signals"], "is_duplicate": name in repeats}


def upstream_rows(mirror: Path) -> Iterator[dict[str, str]]:
    fields = ("url", "language", "source_domain", "date_download", "digest")
    for shard in shards(mirror):
        for name, document, signals in one_at_a_time(*shard):
            meta = json.dumps(
                {"partition": "head_middle", **{key: document[key] for key in fields}}
            )
            text = document["raw_content"]
            yield {
                "raw_content": text,
                "doc_id": name,
                "meta": meta,
                "quality_signals": json.dumps(signals),
            }


def floor(mirror: Path, out: Path) -> None:
    """Inflates every file, and writes as parquet the rows that lie beside the mirror as Arrow."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from isal import igzip_lib

    for path in mirror.with_name("kept-rows").glob("*.arrow"):
        table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        how = {"use_dictionary": False, "write_statistics": ["doc_id", "url"]}
        pq.write_table(table, out / f"{path.stem}.parquet", 5000, compression="zstd", **how)
    for path in mirror.glob("*/*/*/*.json.gz"):
        member = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
        with path.open("rb") as file:
            while not member.eof:
                member.decompress(file.read(1 << 20) if member.needs_input else b"", 1 << 20)


def plain(mirror: Path, out: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def is_good(signals: dict) -> bool:
        within = (low <= signals[name][0][2] <= high for name, (low, high) in SCALARS.items())
        return all(within) and sum(s[2] for s in signals[BULLETS]) / signals[LINES][0][2] <= 0.9

    for number, shard in enumerate(shards(mirror)):
        kept = [
            (name, document["raw_content"], document["url"])
            for name, document, signals in one_at_a_time(*shard)
            if not signals["is_duplicate"] and is_good(signals)
        ]
        table = pa.table(list(zip(*kept, strict=True)), names=["doc_id", "raw_content", "url"])
        pq.write_table(table, out / f"{number}.parquet", compression="zstd")


def duckdb(mirror: Path, out: Path) -> None:
    import duckdb

    connection = duckdb.connect(config={"threads": 1})
    struct = ", ".join(f"{name} DOUBLE[][]" for name in (*SCALARS, BULLETS, LINES))
    bounds = " AND ".join(f"q.{name}[1][3] BETWEEN {a} AND {b}" for name, (a, b) in SCALARS.items())
    for number, (tag, documents, signals, duplicates) in enumerate(shards(mirror)):
        query = f"""
            WITH documents AS (
                SELECT $prefix || (row_number() OVER () - 1) AS doc_id, raw_content, url
                FROM read_ndjson($documents, columns = {{raw_content: 'VARCHAR', url: 'VARCHAR'}})
            ), good AS (
                SELECT id FROM (
                    SELECT id, quality_signals AS q FROM read_ndjson(
                        $signals, columns = {{id: 'VARCHAR', quality_signals: 'STRUCT({struct})'}})
                ) WHERE {bounds} AND list_sum([s[3] FOR s IN q.{BULLETS}]) / q.{LINES}[1][3] <= 0.9
            )
            SELECT * FROM documents WHERE doc_id IN (SELECT id FROM good)
            AND doc_id NOT IN (SELECT doc_id FROM read_parquet($duplicates))
        """
        paths = {"documents": documents, "signals": signals, "duplicates": duplicates}
        paths |= {"out": out / f"{number}.parquet", "prefix": f"{tag}.json.gz/"}
        copy = f"COPY ({query}) TO $out (FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1)"
        connection.execute(copy, {name: str(value) for name, value in paths.items()})


def polars(mirror: Path, out: Path) -> None:
    import polars as pl

    def spans(name: str) -> pl.Expr:
        return pl.col("quality_signals").struct.field(name)

    def score(name: str) -> pl.Expr:
        return spans(name).list.first().list.last()

    struct = pl.Struct(dict.fromkeys((*SCALARS, BULLETS, LINES), pl.List(pl.List(pl.Float64))))
    bullets = spans(BULLETS).list.eval(pl.element().list.last()).list.sum() / score(LINES)
    for number, (tag, documents, signals, duplicates) in enumerate(shards(mirror)):
        good = pl.scan_ndjson(signals, schema={"id": pl.String, "quality_signals": struct}).filter(
            bullets <= 0.9, *(score(name).is_between(*ends) for name, ends in SCALARS.items())
        )
        (
            pl.scan_ndjson(documents, schema={"raw_content": pl.String, "url": pl.String})
            .with_row_index()
            .select(pl.format(f"{tag}.json.gz/{{}}", "index").alias("doc_id"), "raw_content", "url")
            .join(good, left_on="doc_id", right_on="id", how="semi")
            .join(pl.scan_parquet(duplicates), on="doc_id", how="anti")
            .sink_parquet(out / f"{number}.parquet", compression="zstd", compression_level=1)
        )


def datatrove(mirror: Path, out: Path) -> None:
    """It has no join, so this is the documents alone: no signals, no dedupe, no filter."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import ParquetWriter

    def columns(_: object, document) -> dict:
        return {
            "doc_id": document.id,
            "raw_content": document.text,
            "url": document.metadata["url"],
        }

    reader = JsonlReader(str(mirror / "documents"), text_key="raw_content")
    writer = ParquetWriter(str(out / "data"), compression="zstd", adapter=columns)
    LocalPipelineExecutor([reader, writer], logging_dir=str(out / "logs")).run()


if __name__ == "__main__":
    Path(sys.argv[3]).mkdir(parents=True)
    globals()[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
