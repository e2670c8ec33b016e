"""Reading the same bytes by the compiled path and by the plain one, which must agree."""

import gzip
import io
import os
from collections import Counter
from unittest import mock

import numpy as np

from rp2_utils.corpus.shard import Shard
from rp2_utils.read.agreement import COMPARED, check_agreement
from rp2_utils.read.documents import Document, read_documents
from rp2_utils.read.scores import JsonScores
from rp2_utils.read.signals import METADATA_FIELDS, WHOLE, SignalLines, strings_in
from rp2_utils.storage.damage import Damage

SHARD = Shard.named("2023-06/0000/en_head")
NAMES = ("ccnet_length", "rps_doc_word_count", "rps_lines_num_words")


def documents_in(data):
    gaps, found = Counter(), []
    for block in read_documents(io.BytesIO(gzip.compress(data, 0)), SHARD, gaps):
        columns = [block.documents.column(name) for name in Document.__struct_fields__]
        for column in columns:
            column.validate(full=True)
        found.append((block.rows.tolist(), [column.to_pylist() for column in columns]))
    return found, +gaps


def signals_in(data, is_whole):
    fields = (*NAMES, *METADATA_FIELDS, *[WHOLE] * is_whole)
    lines, found = SignalLines(io.BytesIO(gzip.compress(data, 0)), SHARD, fields), []
    for rows, values in lines:
        scores = JsonScores(np.ones(len(rows), bool), "", values)
        found += [
            rows.tolist(),
            *(strings_in(values, name).to_pylist() for name in METADATA_FIELDS),
        ]
        found += [scores.json_maps()] if is_whole else []
        for name in NAMES:
            for part in ("start", "end", "score"):
                one = scores.of_lines(name, part)
                found += [one.scores.tolist(), one.offsets.tolist(), one.present.tolist()]
        found.append(sorted(scores.unreadable))
    return found, lines.bad_lines


def agreement_in(data):
    """Compares the data's first line, as a document or as its signals, with an ordinary one."""
    document, signals, _ = ordinary_lines()
    pair = (document, data) if b'"id"' in data else (data, signals)
    files = [io.BytesIO(gzip.compress(one.partition(b"\n")[0], 0)) for one in pair]
    [block] = read_documents(files[0], SHARD, Counter())
    [(_, values)] = SignalLines(files[1], SHARD, COMPARED)
    return check_agreement(block.rows, block.documents, values, SHARD)


def by_both_paths(read, *arguments):
    """What each path gives, as text, in which NaN equals NaN and 0.0 differs from -0.0."""
    results = []
    for is_plain in ("", "1"):
        with mock.patch.dict(os.environ, RP2_PLAIN_READER=is_plain):
            try:
                results.append(repr(read(*arguments)))
            except Damage as damage:
                results.append(f"Damage: {damage}")
    return results


def check(data):
    """As a documents file, as a signals file that is read in part and whole, and in a join."""
    for read, *arguments in ((documents_in,), (signals_in, 0), (signals_in, 1), (agreement_in,)):
        compiled, plain = by_both_paths(read, data, *arguments)
        assert compiled == plain, (data, compiled, plain)


def ordinary_lines():
    document = (
        rb'{"url": "https://a.example/\/x", "digest": "sha1:A", "length": 12, "nlines": 0, "title":'
        rb' null, "raw_content": "Tab\t \"quotes\" \u00e9 \ud83d\ude00 %b and a longer stretch'
        rb' of plain text\n", "line_ids": [0, 7], "language_score": 0.93, "perplexity": 1.5e2,'
        rb' "other": {"a": [true, false, null, -1.25]}}' % "é € 😀".encode()
    )
    signals = (
        b'{"id":"2023-06/0000/en_head.json.gz/%d","id_int":1,'
        rb'"metadata":{"url":"https://a.example/\/x","source_domain":"a.b","language":"en"},'
        b'"quality_signals":{"ccnet_length":[[0,12,12.0]],"ccnet_nlines":[[0,12,null]],'
        b'"rps_lines_num_words":[[0,5,1],[5,12,-0.12345678]],"rps_doc_word_count":[[0,12,3e-2]]}}'
    )
    return [document, signals % 0, signals % 17]
