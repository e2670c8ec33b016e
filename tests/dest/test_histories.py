"""Random histories of runs, kills, damage and repairs, checked against docs/errors.md.

The oracle is a fresh run of the same command on the same source. RP2_HISTORIES sets how many
histories each job gets.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import rp2_utils
from rp2_utils import Rp2Error, UsageError
from rp2_utils.dest.cards import UNFINISHED
from tests.support import plain
from tests.support.interrupts import Killed, killed_at_write
from tests.support.stored import DAMAGES, damaged
from tools import made_up

HISTORIES = int(os.environ.get("RP2_HISTORIES", 15))
TAGS = ("2023-06/0000/en_head", "2023-14/0000/en_head", "2023-14/0000/it_head")
SHARED = " ".join(f"word{n}" for n in range(20))
LONG = rp2_utils.Keep(lambda row: len(row["raw_content"]) > 40, name="short")
NOTHING = rp2_utils.Keep(lambda row: False, name="all")
TOKENS = {"tokenizer": "bytes", "file_size": 700}
# The options of each job's commands. The source has 15 rows.
COMMANDS = {
    "export": [
        {"languages": "en"},
        {},
        {"steps": LONG},
        {"format": "jsonl"},
        {"dedupe": "selection"},
        {"steps": NOTHING},
        {"dedupe": "selection", "within": "snapshot"},
    ],
    "near_dedupe": [
        {"layout": "typed"},
        {"layout": "typed", "dedupe": "selection"},
        {"steps": LONG},
        {"within": "snapshot"},
        {"within": "snapshot", "snapshots": "2023-14"},
    ],
    "build": [
        TOKENS | {"rows": 15},
        TOKENS | {"rows": 99},
        TOKENS | {"rows": 6},
        TOKENS | {"rows": 6, "steps": LONG},
        TOKENS | {"validation": 0.3, "seed": 1, "format": "nanotron"},
    ],
    "load_dataset": [{}, {"steps": LONG}, {"dedupe": "selection"}],
}
USERS_PATHS = {
    "export": ["data/notes.txt", "clusters/x.npy", f"data/{TAGS[2]}.parquet", "README.md"],
    "near_dedupe": ["clusters/x.npy", f"clusters/{TAGS[1]}.parquet", f"data/{TAGS[2]}.parquet"],
    "build": ["validation/notes.txt", "train/00000/cache/x.npy", "train/00001.bin", "README.md"],
    "load_dataset": ["notes.txt"],
}
JOBS = list(COMMANDS)
CHOICE = st.integers(0, 59)


def pick(items, number):
    return items[number % len(items)] if items else None


def texts(tag, edition):
    """Shards have a text in common, and another edition of a shard lacks it."""
    own = [f"{tag} {edition} {n} ".ljust(20 + 15 * n, "x") for n in range(4)]
    return [*own, f"{tag} again" if edition else SHARED]


@cache
def editions():
    """The bytes of each file of each shard, in two editions."""
    found = {}
    for tag in TAGS:
        for edition in (0, 1):
            with tempfile.TemporaryDirectory() as root:
                made_up.write_corpus(Path(root), {tag: texts(tag, edition)})
                found[tag, edition] = plain.files(root)
    return found


def contents(folder):
    """The files that users see, without following links."""
    found = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            is_hidden = re.search(r"/\.rp2/|/rp2-work|\.incomplete/|\.lock$", str(path))
            if not (is_hidden or path.is_symlink()):
                found[str(path.relative_to(folder))] = path.read_bytes()
    return found


def run(job, dest, source, options):
    """The report and, for the cache, the rows."""
    options = {"source": source, "progress": False, **options}
    if job != "load_dataset":
        return getattr(rp2_utils, job)(dest, **options), None
    loaded = rp2_utils.load_dataset(split="train", cache_dir=str(dest), **options)
    return rp2_utils.report_of(loaded), list(loaded)


def counts_in(report):
    about_this_run = ("dest", "shards_reused", "failed", "seconds")
    fields = {key: value for key, value in report.to_dict().items() if key not in about_this_run}
    return fields, [failure.path for failure in report.failed]


class History(RuleBasedStateMachine):
    job = ""
    # What a fresh run gives, by job, command and state of the source.
    fresh_runs = {}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.home = Path(tempfile.mkdtemp())
        self.source, self.dest = self.home / "mirror", self.home / "out"
        self.editions, self.damaged = dict.fromkeys(TAGS, 0), set()
        self.command, self.users_files, self.ever_written = 0, {}, set()
        # Of a finished build: its command, its files and its report.
        self.finished = None
        self.lost_a_record, self.damaged_state = False, {}
        for tag in TAGS:
            self.write_shard(self.source, tag, is_damaged=False)

    def teardown(self):
        shutil.rmtree(self.home)

    def write_shard(self, root, tag, is_damaged):
        for name, data in editions()[tag, self.editions[tag]].items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(b"" if is_damaged and "documents" in name else data)

    def manifest(self):
        path = self.dest / "manifest.json"
        return json.loads(path.read_text()) if path.exists() and not self.is_damaged(path) else {}

    def is_damaged(self, path):
        return self.damaged_state.get(path) == path.read_bytes()

    def fresh(self, skip, damaged):
        """The counts and the data of a first run, or None if that fails."""
        key = (self.job, self.command, skip, *self.editions.values(), frozenset(damaged))
        if key not in self.fresh_runs:
            with tempfile.TemporaryDirectory() as home:
                source, dest = Path(home, "mirror"), Path(home, "out")
                for tag in TAGS:
                    self.write_shard(source, tag, tag in damaged)
                try:
                    report, rows = run(self.job, dest, source, self.options(skip))
                    self.fresh_runs[key] = counts_in(report), rows or self.data_in(contents(dest))
                except Rp2Error:
                    self.fresh_runs[key] = None
        return self.fresh_runs[key]

    def options(self, skip):
        return COMMANDS[self.job][self.command] | {"on_error": "skip" if skip else "raise"}

    def data_in(self, files):
        return {name: data for name, data in files.items() if "/" in name}

    def own_files(self):
        return {
            k: v for k, v in contents(self.dest).items() if self.dest / k not in self.users_files
        }

    # The moves.

    @initialize(number=CHOICE, damage=st.none() | CHOICE, skip=st.booleans())
    def first_run(self, number, damage, skip):
        if damage is not None:
            self.damage_input(damage)
        self.run_with_other_options(number, skip)

    @rule(skip=st.booleans())
    def run_again(self, skip):
        self.check_run(skip, None)

    @rule(number=CHOICE, skip=st.booleans())
    def run_with_other_options(self, number, skip):
        self.command = number % len(COMMANDS[self.job])
        self.check_run(skip, None)

    @rule(write=st.integers(0, 45), skip=st.booleans(), number=st.none() | CHOICE)
    def run_until_killed(self, write, skip, number):
        if number is not None:
            self.command = number % len(COMMANDS[self.job])
        self.check_run(skip, write)

    @rule(write=st.integers(0, 45))
    def start_over_and_be_killed(self, write):
        shutil.rmtree(self.dest, ignore_errors=True)
        self.users_files, self.ever_written, self.finished = {}, set(), None
        self.lost_a_record, self.damaged_state = False, {}
        self.check_run(False, write)

    @rule(number=CHOICE)
    def damage_input(self, number):
        self.damaged.add(tag := pick(TAGS, number))
        self.write_shard(self.source, tag, is_damaged=True)

    @rule(skip=st.booleans())
    def repair_inputs_and_run(self, skip):
        while self.damaged:
            self.write_shard(self.source, self.damaged.pop(), is_damaged=False)
        self.check_run(skip, None)

    @rule(number=CHOICE)
    def change_input(self, number):
        self.editions[tag := pick(TAGS, number)] ^= 1
        self.write_shard(self.source, tag, tag in self.damaged)

    @rule(number=CHOICE, is_cut=st.booleans())
    def lose_output(self, number, is_cut):
        if name := pick(sorted(self.own_files()), number):
            if is_cut and name.endswith((".parquet", ".jsonl", ".bin", ".ds", ".arrow")):
                os.truncate(self.dest / name, 3)
            else:
                os.remove(self.dest / name)
            self.lost_a_record |= name == "manifest.json"

    @rule(number=CHOICE)
    def delete_work_file(self, number):
        paths = (path for path in self.dest.glob("**/*work-1*/**/*") if path.is_file())
        if path := pick(sorted(paths), number):
            path.unlink()

    @rule(number=CHOICE, place=st.integers(0, 9999), how=st.sampled_from(DAMAGES))
    def damage_stored_state(self, number, place, how):
        paths = [self.dest / "manifest.json", *self.dest.glob("**/rp2-receipt.json")]
        paths += self.dest.glob(".rp2/*.json")
        paths += (
            one
            for name in ("exported", "work-1")
            for one in self.dest.glob(f".rp2/{name}/**/*.json")
        )
        if path := pick(sorted(filter(Path.is_file, paths)), number):
            path.write_bytes(damaged(path.read_bytes(), how, place))
            self.damaged_state[path] = path.read_bytes()

    @rule(number=CHOICE, kind=st.sampled_from(["file", "link", "linked folder"]))
    def put_users_file(self, number, kind):
        name = pick(USERS_PATHS[self.job], number)
        if self.job == "load_dataset":
            name = f"{os.path.dirname(pick(sorted(self.own_files()), number) or 'a/b')}/{name}"
        path, outside = self.dest / name, self.home / f"elsewhere-{len(self.users_files)}"
        # A path at which the job has written, or has been about to, counts as its own.
        is_claimed = (self.dest / ".rp2/claims" / name.replace("/", "%2F")).exists()
        if os.path.lexists(path) or name in self.ever_written or is_claimed:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        outside.mkdir(exist_ok=True)
        (outside / "00000.txt").write_text("mine")
        if kind == "file":
            path.write_text("mine")
        else:
            path.symlink_to(outside / "00000.txt" if kind == "link" else outside)
        self.users_files[path] = outside

    # The rules.

    @invariant()
    def rule_1_the_users_files_stay(self):
        for path, outside in self.users_files.items():
            assert path.is_symlink() or path.read_text() == "mine"
            assert (outside / "00000.txt").read_text() == "mine"

    def check_run(self, skip, killed_at):
        before, was, result, error = self.own_files(), self.manifest(), None, None
        try:
            with contextlib.suppress(Killed), killed_at_write(killed_at):
                result = run(self.job, self.dest, self.source, self.options(skip))
        except Rp2Error as raised:
            error = raised
        named = [path for path in self.damaged_state if str(path) in str(error)]
        if named:  # such a refusal changes nothing, and its cure is to delete the file
            assert self.own_files() == before and self.is_damaged(named[0])
            named[0].unlink()
            self.lost_a_record = True
            return
        after = self.own_files()
        self.ever_written |= after.keys()
        self.rule_1_the_users_files_stay()
        if self.finished:
            self.rule_2_a_finished_build_never_changes(before, after, result, error)
        elif result:
            self.rule_4_reused_work_equals_fresh_work(skip, after, *result)
        elif error:
            self.rule_4_only_what_cannot_work_is_refused(skip, error, was, before)
        if error or (result and not result[0].ok):
            self.rule_3_a_failed_run_takes_nothing_away(before, after, was)
        if after.get("manifest.json") != before.get("manifest.json"):
            self.rule_5_complete_means_that_every_file_is_there(after)
        if self.job == "build" and self.manifest().get("complete") and not self.finished:
            self.finished = self.command, after, result and result[0]
        if result and result[0].ok:
            assert not list(self.dest.glob(".rp2/work*"))

    def rule_2_a_finished_build_never_changes(self, before, after, result, error):
        command, files, report = self.finished
        if self.lost_a_record and not before:  # nothing is left of it
            self.finished = None
            return
        assert before.keys() <= after.keys()
        assert all(data in (files[name], before.get(name)) for name, data in after.items())
        if error:
            assert after == before
            assert command != self.command or before != files
        if result:
            assert (command, after, result[0]) == (self.command, files, report or result[0])

    def rule_3_a_failed_run_takes_nothing_away(self, before, after, was):
        old, new, now = self.data_in(before), self.data_in(after), self.manifest()
        if self.job == "load_dataset":
            receipts = (data for name, data in old.items() if "receipt" in name)
            whole = [] if self.damaged_state else list(map(json.loads, receipts))
            if not (self.damaged_state or any(one["reports"]["train"]["failed"] for one in whole)):
                assert old.keys() <= new.keys()
        elif self.job != "build" or not now.get("complete"):
            # A shard that was done again may have no row left, and other options leave none.
            gone = {name for name in old.keys() - new.keys() if name.startswith(("data", "train"))}
            gone = {name for name in gone if not (self.dest / f".rp2/stale/{name}.stale").exists()}
            assert not gone & {f"data/{tag}.parquet" for tag in self.damaged}
            assert not gone or (self.job != "build" and now["shards"]["finished"])
        if new == old and was.get("complete"):
            named = {
                one["path"]: one["sha256"] for one in was["files"] + was.get("cluster_files", [])
            }
            is_intact = all(hashlib.sha256(old.get(k, b"")).hexdigest() == named[k] for k in named)
            may_be_stale = self.job != "build" and self.source_state() != self.state_when_complete
            if is_intact and not may_be_stale and {"README.md", ".gitignore"} <= before.keys():
                assert after == before

    def source_state(self):
        languages = self.manifest()["options"]["languages"] or ("en", "it")
        snapshots = self.manifest()["options"]["snapshots"] or ("2023-06", "2023-14")
        tags = [tag for tag in TAGS if tag[13:15] in languages and tag[:7] in snapshots]
        return [(self.editions[tag], tag in self.damaged) for tag in tags]

    def rule_4_reused_work_equals_fresh_work(self, skip, after, report, rows):
        data = rows or self.data_in(after)
        if self.job in ("export", "near_dedupe"):
            assert (UNFINISHED.encode() in after["README.md"]) != self.manifest()["complete"]
        assert (counts_in(report), data) == self.fresh(skip, self.damaged)
        if report.ok and self.job != "load_dataset":
            assert self.manifest()["complete"]
            assert "README.md" in after and b"Incomplete" not in after["README.md"]

    def rule_4_only_what_cannot_work_is_refused(self, skip, error, was, before):
        if self.fresh(skip, self.damaged) is None:
            return
        assert isinstance(error, UsageError), error
        is_other_export = "holds an export that differs" in str(error) and self.data_in(before)
        is_users_file = any(path.name in str(error) for path in self.users_files)
        is_not_ours = self.users_files and "Give an empty folder" in str(error)
        assert is_other_export or is_users_file or is_not_ours or self.lost_a_record, error

    def rule_5_complete_means_that_every_file_is_there(self, after):
        manifest = self.manifest()
        if manifest.get("complete"):
            for entry in manifest["files"] + manifest.get("cluster_files", []):
                assert hashlib.sha256(after[entry["path"]]).hexdigest() == entry["sha256"]
            self.state_when_complete = self.source_state()


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_no_history_breaks_a_rule(job):
    machine = type(f"History_of_{job}", (History,), {"job": job})
    # Shrinking a history would take minutes, and they are short already.
    how = settings(max_examples=HISTORIES, stateful_step_count=9, phases=[Phase.generate])
    run_state_machine_as_test(machine, settings=how)
