import json
import os
import re
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import rp2_utils
from rp2_utils import Annotate, Edit, Keep, StepError, UsageError
from tests.support import builds, corpora, faults, plain
from tests.support.corpora import PLAIN
from tests.support.running import command, export_rows, python, rp2, started, wait_until
from tools import made_up


def steps(log):
    class Scorer:
        def setup(self):
            self.letter = "e"
            with open(log, "a") as file:
                print(os.getpid(), file=file)

        def __call__(self, batch):
            return pc.count_substring(batch["raw_content"], self.letter)

    return [
        Keep(lambda row: (row["word_count"] or 0) > 10, name="short", columns=["word_count"]),
        Edit(lambda row: row["raw_content"].replace("\n", " bob@example.org ", 1)),
        Annotate(Scorer(), name="Es", type="int64", batched=True),
        Keep(lambda row: row["Es"] % 3, name="thirds", columns="Es"),
    ]


def plain_loop(corpus):
    for one in plain.records(corpus):
        if (
            one["signals"]
            and one["signals"]["rps_doc_word_count"][0][2] > 10
            and not one["is_duplicate"]
        ):
            count = one["raw_content"].replace("\n", " bob@example.org ", 1).count("e")
            if count % 3:
                text = one["raw_content"].replace("\n", " <EMAIL> ", 1)
                yield {"doc_id": one["doc_id"], "raw_content": text, "Es": count}


@pytest.fixture
def options(corpus, tmp_path):
    chosen = {"source": corpus, "dedupe": True, "mask": "emails,ips"}
    return chosen | {"steps": steps(str(tmp_path / "log")), "columns": "doc_id,raw_content,Es"}


@pytest.mark.parametrize("where", ["one worker", "two workers", "dask"])
def test_an_export_equals_a_plain_loop_and_sets_up_once_a_worker(
    request, corpus, options, tmp_path, where
):
    how = {"workers": 2 if where == "two workers" else 1}
    how = {"scheduler": request.getfixturevalue("scheduler")} if where == "dask" else how
    report = rp2_utils.export(tmp_path / "out", **options, **how)
    assert plain.exported(tmp_path / "out") == list(plain_loop(corpus))
    assert set(report.dropped) == {"duplicate", "short", "thirds"}
    assert report.masked["emails"] == str(list(plain_loop(corpus))).count("<EMAIL>")
    assert report.edited["edit"] > report.masked["emails"]
    pids = (tmp_path / "log").read_text().split()
    assert len(pids) == len(set(pids))
    assert rp2_utils.export(tmp_path / "out", **options).shards_reused == 10


def test_steps_work_in_every_job(corpus, options, tmp_path):
    expected, cache = list(plain_loop(corpus)), str(tmp_path / "cache")
    for how in ({"streaming": True}, {"cache_dir": cache, "num_proc": 2}):
        assert list(rp2_utils.load_dataset(split="train", **options, **how)) == expected
    assert list(rp2_utils.TrainingStream(shuffle=False, **options)) == expected
    rp2_utils.build(tmp_path / "built", **options)
    assert sorted(builds.rows(tmp_path / "built"), key=expected.index) == expected
    rp2_utils.near_dedupe(tmp_path / "near", **options)
    assert 0 < len(near := plain.exported(tmp_path / "near")) < len(expected)
    assert [row for row in expected if row in near] == near
    assert export_rows(tmp_path / "copy", source=tmp_path / "near") == near
    del options["columns"]
    kept = rp2_utils.stats(**options).recipes["no filter"].kept
    assert (kept.rows, kept.characters) == (
        len(expected),
        sum(len(one["raw_content"]) for one in expected),
    )


def test_a_lambda_reaches_a_spawned_dataloader_worker(corpus, options):
    data = pytest.importorskip("torch.utils.data")
    stream = rp2_utils.TrainingStream(shuffle=False, **options)
    loader = data.DataLoader(
        stream, batch_size=None, num_workers=1, multiprocessing_context="spawn"
    )
    assert list(loader) == list(plain_loop(corpus))


RULES = """import re
from dataclasses import dataclass
import rp2_utils

BANNED = {"aa", "ee", "oo"}
PATTERN = re.compile("t.t")
UNUSED = 1

def is_banned(word):
    return word in BANNED or PATTERN.fullmatch(word)

@dataclass
class Rule:
    most: int = 0

    def __call__(self, row):
        return sum(1 for word in row["raw_content"].split() if is_banned(word)) <= self.most

STEPS = [rp2_utils.Keep(Rule(), name="banned")]
"""


def test_a_killed_export_resumes_and_only_a_change_to_the_step_is_refused(host, listing, tmp_path):
    rules, out = tmp_path / "rules.py", tmp_path / "out"
    rules.write_text(RULES)
    words = [
        "export",
        "--source",
        host.url,
        "--listing",
        listing,
        "--step",
        f"{rules}:STEPS",
        "--json",
    ]
    host.inject("es_head", faults.halfway("stall"))
    with started(command(*words, out)):
        wait_until(lambda: host.requests("es_head") and list(out.glob(".rp2/exported/*/*/*")))
    rules.write_text("# A comment\n" + RULES.replace("UNUSED = 1", "UNUSED = 2"))
    report = json.loads(rp2(*words, out, "--workers=2").stdout)
    assert report["shards_reused"] > 0 < report["dropped"]["banned"]
    rp2(*words, tmp_path / "calm")
    assert plain.files(out) == plain.files(tmp_path / "calm")
    for old, new in [
        ('"oo"', '"ii"'),
        ("t.t", "t.."),
        ("= 0", "= 1"),
        ("<=", "<"),
        (" or ", " and "),
    ]:
        rules.write_text(RULES.replace(old, new))
        with pytest.raises(UsageError, match="differs in step banned"):
            rp2_utils.export(out, source=host.url, listing=listing, steps=f"{rules}:STEPS")


def test_a_scripts_step_has_the_same_identity_in_the_next_process(tmp_path):
    code = (
        RULES
        + "import sys\nreport = rp2_utils.export(sys.argv[1], source='demo', steps=STEPS)\n"
        + "print(report.shards_reused)"
    )
    found = [python(code, tmp_path, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"]
    assert found == ["0\n", "9\n"]


def test_a_closures_values_count_unless_a_version_stands_for_them(corpus, tmp_path):
    def count(least, **how):
        step = Keep(lambda row: len(row["raw_content"]) > least, **how)
        return len(
            rp2_utils.load_dataset(
                source=corpus, steps=step, split="train", cache_dir=str(tmp_path)
            )
        )

    assert (
        count(1) > count(400) == count(400, version=1) == count(1, version=1) < count(1, version=2)
    )


def failing(row):
    return 1 / (not row["doc_id"].endswith(f"{PLAIN}.json.gz/7"))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (Keep(failing), "ZeroDivisionError"),
        (
            Keep(lambda rows: list(map(failing, rows.to_pylist())), batched=True),
            "ZeroDivisionError",
        ),
        (Edit(lambda row: None if row["doc_id"].endswith("/7") else ""), "not a valid string"),
        (
            Annotate(
                lambda row: 1.5 if row["doc_id"].endswith("/7") else 1, name="n", type="int64"
            ),
            "1.5",
        ),
        (
            Keep(lambda rows: [n != 7 or None for n in range(len(rows))], batched=True),
            "true or false",
        ),
    ],
    ids=range(5),
)
def test_a_failing_step_names_itself_and_the_document_and_is_never_skipped(
    corpus, tmp_path, step, cause
):
    with pytest.raises(StepError, match=rf"step \w+ failed on {PLAIN}.json.gz/7: .*{cause}"):
        rp2_utils.export(tmp_path, source=corpus, steps=step, on_error="skip", **corpora.ONLY_PLAIN)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: len, "Wrap it in"),
        (lambda: Keep(dict), "pass an instance"),
        (lambda: Keep(len, name="num_sentences"), "is taken"),
        (lambda: Annotate(len, name="url", type="string"), "is taken"),
        (lambda: Annotate(len, name="n", type="date"), "not offered"),
        (lambda: Keep(len, columns=["titel"]), "Did you mean 'title'"),
        (lambda: "absent.py:STEPS", "rules.py:NAME"),
        (lambda: f"{os.devnull}", "rules.py:NAME"),
    ],
    ids=range(8),
)
def test_a_step_that_cannot_work_is_refused_before_any_transfer(host, tmp_path, make, message):
    with pytest.raises(UsageError, match=message):
        rp2_utils.export(tmp_path, source=host.url, filter="c4", steps=[make()])
    assert not host.log


MASKED = {
    "Write to José.O'Neil+x@mail.example.co.uk.": "Write to <EMAIL>.",
    "(a@b.org,'c@d.org') mailto:e@f.it?x": "(<EMAIL>,'<EMAIL>') mailto:<EMAIL>?x",
    "@handle, a@b, 3@1.50 and a @ b.org": None,
    "8.8.8.8, http://1.1.1.1:80/ and IP:93.184.216.34.": "<IP>, http://<IP>:80/ and IP:<IP>.",
    "10.0.0.1 127.0.0.1 192.168.1.1 999.1.1.1 1.2.3.4.5 v1.2.3.4 224.0.0.1": None,
    "2606:4700:4700::1111: and [2a00:1450:4001:81c:0:0:0:200e]": "<IP>: and [<IP>]",
    "2001:db8::1 fe80::1 2023:10:11 12:30:45": None,
    "": None,
}


def test_masking_replaces_addresses_and_nothing_else(tmp_path):
    made_up.write_corpus(tmp_path / "in", {PLAIN: list(MASKED)})
    report = rp2_utils.export(tmp_path / "out", source=tmp_path / "in", mask="IPs, emails")
    found = [row["raw_content"] for row in plain.exported(tmp_path / "out")]
    assert found == [masked or text for text, masked in MASKED.items()]
    assert report.masked == {"emails": 4, "ips": 5}


def test_masking_ends_on_texts_that_make_a_pattern_backtrack(tmp_path):
    texts = [
        unit * (600_000 // len(unit)) + "@"
        for unit in ("a", "a@", "@a.", "1.", "2222:", "a.", "a-")
    ]
    documents = (made_up.document(corpora.SHARD, *pair) for pair in enumerate(texts))
    made_up.write_lines(tmp_path / "in", corpora.SHARD, "documents", documents)
    options = {"source": tmp_path / "in", "mask": "emails,ips", "columns": "raw_content"}
    assert export_rows(tmp_path / "out", **options) == [{"raw_content": text} for text in texts]


def column(kind, value):
    return Annotate(lambda row: value, name="n", type=kind)


class Exits:
    def setup(self):
        sys.exit()

    def __call__(self, row):
        return True


MISREAD = {
    "column": Keep(lambda rows: np.zeros((len(rows), 1), bool), batched=True),
    "dict of rows": Keep(lambda rows: dict.fromkeys(rows["doc_id"], False), batched=True),
    "dict": Keep(lambda row: {"keep": False}),
    "tuple": Keep(lambda row: (False, "spam")),
    "tuples": Keep(lambda rows: [(False, "spam")] * len(rows), batched=True),
    "word": Keep(lambda row: "False"),
    "nan": Keep(lambda row: float("nan")),
    "numpy nan": Keep(lambda row: np.float32("nan")),
    "generator": Keep(lambda row: (False for _ in "a")),
    "method": Keep(lambda row: row["raw_content"].isupper),
    "fraction in a list": column("list:int64", [1.5]),
    "decimal": column("int64", Decimal("1.5")),
    "string for a list": column("list:string", "news"),
    "dict for a list": column("list:string", {"news": 1}),
    "too large": column("float32", 1e300),
    "too large in a list": column("list:float32", np.array([1e300])),
    "exit": Keep(lambda row: sys.exit()),
    "batched exit": Keep(lambda rows: sys.exit(0), batched=True),
    "exit in setup": Keep(Exits()),
}


@pytest.mark.parametrize("case", MISREAD)
def test_a_result_that_would_be_misread_is_an_error(corpus, case):
    cause = "SystemExit" if "exit" in case else "it returned"
    with pytest.raises(StepError, match=f"^step .* failed .*: {cause}"):
        list(rp2_utils.TrainingStream(source=corpus, steps=MISREAD[case], **corpora.ONLY_PLAIN))


def test_other_results_keep_their_meaning(tmp_path):
    true = [True, 2, 0.5, "no spam", ["a"], {"a"}, re.match("a", "a"), np.True_, np.array([1])]
    false = [False, 0, None, "", [], set(), np.float32(0), pa.scalar(False)]
    made_up.write_corpus(tmp_path, {PLAIN: list(map(str, range(len(true + false))))})
    steps = [
        Keep(lambda row: (true + false)[int(row["raw_content"])], version=1),
        Annotate(lambda rows: np.ones((len(rows), 2)), name="a", type="list:int64", batched=True),
        column("float32", float("inf")),
    ]
    rows = list(rp2_utils.TrainingStream(source=tmp_path, steps=steps, shuffle=False))
    assert [int(row["raw_content"]) for row in rows] == list(range(len(true)))
    assert (rows[0]["a"], rows[0]["n"]) == ([1, 1], float("inf"))


def test_a_step_file_that_exits_is_an_error(tmp_path):
    (tmp_path / "rules.py").write_text("import sys\nsys.exit()")
    with pytest.raises(UsageError, match="line 2: SystemExit"):
        rp2_utils.export(tmp_path / "out", source="demo", steps=f"{tmp_path}/rules.py:STEPS")


@pytest.mark.parametrize("on_dask", [False, True])
def test_setup_runs_once_a_worker_though_a_build_sends_its_steps_in_several_rounds(
    request, tmp_path, on_dask
):
    log = tmp_path / "log"

    class Logs:
        def setup(self):
            with open(log, "a") as file:
                print(os.getpid(), file=file)

        def __call__(self, row):
            return True

    where = {"scheduler": request.getfixturevalue("scheduler")} if on_dask else {"workers": 2}
    root = corpora.numbered(tmp_path / "in", [2] * 12)  # far smaller than the build expects
    rp2_utils.build(tmp_path / "out", source=root, rows=22, steps=Keep(Logs()), **where)
    assert len(pids := log.read_text().split()) == len(set(pids))
