"""Work on text, in our kernels and in other tools: python -m benchmarks.text_peers NAME IN OUT"""

import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec
from isal import igzip

from tools.fetch_models import GPT2, folder_of


class _Document(msgspec.Struct):
    raw_content: str


def texts_in(mirror: Path) -> Iterator[list[str]]:
    decode = msgspec.json.Decoder(_Document).decode
    for path in sorted(mirror.glob("documents/*/*/*.json.gz")):
        with igzip.open(path) as file:
            while batch := [decode(line).raw_content for line in islice(file, 600)]:
                yield batch


def megabytes_in(mirror: Path) -> float:
    return sum(len(text.encode()) for batch in texts_in(mirror) for text in batch) / 1e6


def inflate_and_encode(mirror: Path, out: Path) -> None:
    """From the files to a count of tokens. No id is converted or written."""
    import tokenizers

    tokenizers.set_max_threads(1)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder_of(GPT2) / "tokenizer.json")).compile()
    how, count = {"add_special_tokens": False, "encode_special_tokens": True}, 0
    for batch in texts_in(mirror):
        count += len(batch) + sum(map(len, tokenizer.encode_batch(batch, **how)))
    print(count)


def _run_datatrove(mirror: Path, out: Path, *steps) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader

    reader = JsonlReader(str(mirror / "documents"), text_key="raw_content")
    LocalPipelineExecutor([reader, *steps], logging_dir=str(out / "logs")).run()


def datatrove_tokens(mirror: Path, out: Path) -> None:
    from datatrove.pipeline.tokens import DocumentTokenizer

    file = str(folder_of(GPT2) / "tokenizer.json")
    step = DocumentTokenizer(
        str(out / "data"), tokenizer_name_or_path=file, eos_token="<|endoftext|>"
    )
    _run_datatrove(mirror, out, step)


def datatrove_gopher(mirror: Path, out: Path) -> None:
    from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter

    # The tiled text has its letters permuted, so it has no stop words.
    _run_datatrove(mirror, out, GopherRepetitionFilter(), GopherQualityFilter(min_stop_words=None))


def our_signals(mirror: Path, out: Path) -> None:
    from rp2_utils.kernels.minhash import BANDS, bands_of, signatures_of
    from rp2_utils.kernels.phrases import phrases_of
    from rp2_utils.kernels.signals import DEFINITIONS, Measurements
    from rp2_utils.read import arrays

    lists = phrases_of(["the", "of"]), phrases_of(["bad", "very bad"])
    for batch in texts_in(mirror):
        measured = Measurements(arrays.strings(batch), *lists)
        for definition in DEFINITIONS.values():
            definition(measured)
        signatures = signatures_of(measured.words)
        for similarity in BANDS:
            bands_of(*signatures, similarity)


def plain_signals(mirror: Path, out: Path) -> None:
    from tests.support import plain_signals

    for batch in texts_in(mirror):
        for text in batch:
            plain_signals.signals(text, {"the", "of"}, {"bad", "very bad"})
            plain_signals.bands(text)


def tuple_set(mirror: Path, texts: Path) -> None:
    from tests.support.plain_signals import PhraseSet

    phrases = PhraseSet(texts.read_text().split("\n"))
    print(sum(phrases.is_in(text) for batch in texts_in(mirror) for text in batch))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
