"""A refusal offers only cures that its command accepts, and each of them succeeds."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import rp2_utils
from rp2_utils.cli.main import main
from rp2_utils.storage.locate import DEMO

DOCUMENT, TAIL = "2023-06/0000/it_head.json.gz/0", "2023-06/0000/en_tail.json.gz/0"
COLUMNS, COMPUTE = "--columns raw_content,doc_id,meta", "--compute all"
LISTS, HEAD = "--word-lists lists", "--partition head_middle"
MISSING = "--compute missing"
TOKENS = "build out --tokenizer bytes"
# A command, and each cure that it is offered. The flags of a cure are added to the command, and
# one that starts with "no" is taken away. A refusal may name no flag but those.
REFUSALS = [
    ("export out --source bare", [COLUMNS, COMPUTE]),
    ("export out --source bare --filter gopher", [COMPUTE]),
    ("export out --source bare --filter c4", [f"{COMPUTE} {LISTS}"]),
    ("export out --source bare --filter lucie", []),
    ("export out --source bare --dedupe", [f"no--dedupe {COLUMNS}", f"no--dedupe {COMPUTE}"]),
    ("near-dedupe out --source bare", [COMPUTE]),
    ("stats --source bare", [COMPUTE]),
    ("stats --source signals --dedupe", ["no--dedupe"]),
    (f"{TOKENS} --source bare --filter gopher", [COMPUTE]),
    (f"{TOKENS} --source signals --dedupe", ["no--dedupe"]),
    (f"show {DOCUMENT} --source signals", [COMPUTE]),
    ("export out --source holed", ["--on-error skip"]),
    (f"show {DOCUMENT} --source holed", []),
    (f"show {DOCUMENT} --source skipped", []),
    ("export out --source demo --partition all --filter gopher", [MISSING, HEAD]),
    ("export out --source demo --partition all --filter c4", [f"{MISSING} {LISTS}", HEAD]),
    ("export out --source demo --partition all --filter lucie", [HEAD]),
    ("plan --source demo --partition all --filter c4", [MISSING, HEAD]),
    ("export out --source tail --filter gopher", [MISSING]),
    ("export out --source demo --listing tail.txt --partition all --filter gopher", [MISSING]),
    ("export out --source bare-tail --partition all --filter gopher", [MISSING]),
    ("export out --source textless --filter gopher", [HEAD]),
    ("export out --source edited-textless --filter c4-lines", []),
    (f"show {TAIL} --source demo --filter gopher", [MISSING]),
    ("export out --source computed --filter c4", [f"{COMPUTE} {LISTS}"]),
    (f"export out --source computed {LISTS} --filter c4", [COMPUTE]),
    ("export out --source edited --filter c4-lines", [f"{COMPUTE} {LISTS}"]),
    ("export out --source demo --filter redpajama-v1", ["--languages en"]),
    (f"show {DOCUMENT} --source demo --filter redpajama-v1", []),
    ("build out --source demo --filter redpajama-v1 --rows 2 --mix en=1,it=1", ["--mix=en=1"]),
    ("build out --source demo --mix en=1", ["--tokens 1k --tokenizer bytes", "--rows 2"]),
    ("build out --source demo --tokens 1k --columns meta", ["--tokenizer bytes --format parquet"]),
    ("stats --source demo --samples 1", ["--html page.html --filter gopher"]),
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    shutil.copytree(Path(DEMO, "documents"), folder / "bare/documents")
    shutil.copytree(DEMO, folder / "signals", ignore=shutil.ignore_patterns("duplicates"))
    shutil.copytree(DEMO, folder / "holed")
    (folder / "holed/quality_signals/2023-06/0000/it_head.signals.json.gz").unlink()
    (folder / "lists/ldnoobw").mkdir(parents=True)
    for language in ("en", "es", "it"):
        (folder / "lists/ldnoobw" / language).write_text("zounds\n")
    rp2_utils.export(folder / "skipped", source=folder / "holed", on_error="skip")
    rp2_utils.export(folder / "tail", source="demo", partition="tail")
    rp2_utils.export(folder / "edited", source="demo", filter="c4-lines")
    rp2_utils.export(folder / "computed", source=folder / "bare", compute="all")
    (folder / "tail.txt").write_text("2023-06/0000/en_tail\n")
    shutil.copytree(DEMO, folder / "bare-tail", ignore=shutil.ignore_patterns("*head*", "*middle*"))
    textless = {"source": "demo", "columns": "doc_id,meta,quality_signals"}
    rp2_utils.export(folder / "textless", **textless)
    rp2_utils.export(folder / "edited-textless", filter="c4-lines", **textless)
    return folder


@pytest.fixture
def run(sources, tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that has the sources. It returns the error, if there is one."""
    monkeypatch.chdir(tmp_path)
    for source in sources.iterdir():
        Path(source.name).symlink_to(source)

    def error_of(command):
        shutil.rmtree("out", ignore_errors=True)
        main(shlex.split(command))
        return capsys.readouterr().err.partition("rp2: error: ")[2]

    return error_of


def flags_in(text):
    """The flags that a text names, outside other commands. Python's keywords count as flags."""
    text = re.sub(r"`.*?`|with --source", "", text)
    named = re.findall(r"--([a-z-]+)", text) + re.findall(r'(\w+)="', text)
    return {name.replace("_", "-") for name in named}


def cured(command, cure):
    """The command with the cure's flags, in place of any that it has of those."""
    for flag in flags_in(cure):
        command = re.sub(rf" --{flag}( [^-]\S*)?", "", command)
    return " ".join([command, *(word for word in cure.split() if not word.startswith("no--"))])


@pytest.mark.parametrize(("command", "cures"), REFUSALS, ids=[one for one, _ in REFUSALS])
def test_each_cure_that_is_offered_succeeds(run, command, cures):
    assert (refusal := run(command))
    assert flags_in(refusal) == flags_in(" ".join(cures)), refusal
    assert [run(cured(command, cure)) for cure in cures] == [""] * len(cures)


@pytest.mark.parametrize("recipe", ["lucie", "mine.toml"])
def test_the_recipe_that_a_refusal_spells_out_succeeds(run, recipe):
    Path("mine.toml").write_text('extends = "lucie"')
    command = "export out --source bare --compute all --filter"
    refusal = run(f"{command} {recipe}")
    assert "(--word-lists) and turn off ut1_blacklist" in refusal
    Path("cured.toml").write_text("\n".join(re.findall("`(.*?)`", refusal)))
    assert run(f"{command} cured.toml") == ""


@pytest.mark.parametrize(
    "command",
    [f"{TOKENS} --source demo --dedupe selection", "stats --source computed --dedupe"],
)
def test_a_job_that_cannot_dedupe_is_sent_through_an_export(run, command):
    assert re.search(r"--dedupe selection.* as the source, with no dedupe", run(command))
    job, _, source = command.partition(" --dedupe")[0].partition(" --source ")
    assert run(f"export pool --source {source} --dedupe selection") == ""
    assert run(f"{job} --source pool") == ""


def test_a_rank_is_told_that_deduping_its_selection_takes_no_ranks(tmp_path, caplog):
    options = {"source": "demo", "partition": "tail"}
    rp2_utils.export(tmp_path / "alone", dedupe=True, **options)
    assert 'dedupe="selection" dedupes them' in caplog.text
    rp2_utils.export(tmp_path / "ranked", dedupe=True, rank=0, world_size=2, **options)
    assert 'dedupe="selection" and no ranks dedupes them' in caplog.text
