"""A step's identity covers the user's modules that it imports, and the files that it names."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import rp2_utils
from rp2_utils import StepError, UsageError
from tests.support import plain
from tests.support.running import python
from tests.support.stored import as_manifest_version_1

SMALL = {"source": "demo", "languages": "it", "columns": "doc_id,s", "workers": 1}
HEAD = "import json, os, sqlite3\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"
TAIL = "\nimport rp2_utils\nSTEP = rp2_utils.Annotate(f, name='s', type='string', version=VERSION)"


class Project:
    """A folder with rules.py, whose `f` gives the column `s`."""

    def __init__(self, root, monkeypatch):
        self.root, self._monkeypatch, self._path = root, monkeypatch, list(sys.path)
        root.mkdir()
        monkeypatch.chdir(root)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def forget(self):
        """Leave nothing imported, as in a new process."""
        for name in [name for name in sys.modules if name.startswith("my_")]:
            del sys.modules[name]
        sys.path_importer_cache.clear()
        self._monkeypatch.setattr(sys, "path", list(self._path))

    def options(self, version=None):
        self.forget()
        self.write({"rules.py": f"{HEAD}{self.code}\nVERSION = {version!r}{TAIL}"})
        return SMALL | {"steps": f"{self.root}/rules.py:STEP"}

    def export(self, dest="out", version=None, **how):
        return rp2_utils.export(self.root / dest, **self.options(version) | how)

    def move(self):
        self.root = self.root.rename(self.root.with_name("moved"))
        self._monkeypatch.chdir(self.root)
        self._monkeypatch.setenv("RP2_CACHE", str(self.root.with_name("another cache")))


@pytest.fixture
def project(tmp_path, monkeypatch):
    yield (made := Project(tmp_path / "project", monkeypatch))
    made.forget()


def version_in(raised):
    return re.search(r'version="(.+?)"', str(raised.value))[1]


def in_setup(*lines):
    body = "".join(f"        {line}\n" for line in lines)
    call = "    def __call__(self, row): return self.word\n"
    return f"class F:\n    def setup(self):\n{body}{call}f = F()"


WORD = "def word(): return 'AAA'"
READ = "def f(row): return open({}).read()"
# The step's code, the other files, and what a refusal names. AAA is what gets changed.
CASES = {
    "function": (
        "from my_a import word\ndef f(row): return word()",
        {"my_a.py": WORD},
        "module my_a",
    ),
    "module": (
        "import my_a\ndef f(row): return my_a.word()",
        {"my_a.py": "from my_b import *", "my_b.py": WORD},
        "module my_b",
    ),
    "class": (
        "import my_a\nclass F(my_a.Base):\n    def __call__(self, row): return self.word\nf = F()",
        {"my_a.py": "class Base: word = 'AAA'"},
        "module my_a",
    ),
    "imported late": (
        in_setup("from my_p import a", "self.word = a.word()"),
        {
            "my_p/__init__.py": "",
            "my_p/a.py": "def word():\n    from .deep import b\n    return b.word()",
            "my_p/deep/b.py": WORD,
        },
        "module my_p.deep.b",
    ),
    "imported by name": (
        "import importlib\ndef f(row): return importlib.import_module('my_a').word()",
        {"my_a.py": WORD},
        "module my_a",
    ),
    "added to the path": (
        in_setup(
            "import sys; sys.path.append(str(HERE / 'lib'))", "import my_a; self.word = my_a.word()"
        ),
        {"lib/my_a.py": WORD},
        "module my_a",
    ),
    "relative": (in_setup("self.word = open('m.bin').read()"), {"m.bin": "AAA"}, "file m.bin"),
    "absolute": ("M = str(HERE / 'a/m')\n" + READ.format("M"), {"a/m": "AAA"}, "file a/m"),
    "joined": (READ.format("HERE / 'a' / 'b' / 'm'"), {"a/b/m": "AAA"}, "file a/b/m"),
    "formatted": (READ.format("f'{HERE}/a/m'"), {"a/m": "AAA"}, "file a/m"),
    "by language": (
        "L = 'it'\n" + READ.format("f'lists/{L}.txt'"),
        {"lists/it.txt": "AAA"},
        "file lists/it.txt",
    ),
    "put together": (
        "L = 'it'\n" + READ.format("f'bad_{L}.txt'"),
        {"bad_it.txt": "AAA"},
        "file bad_it.txt",
    ),
    "under another name": (
        "from my_a import read as g\ndef f(row): return g()",
        {
            "my_a.py": "from my_b import M as N\ndef read(): return open(N).read()",
            "my_b.py": "M = 'm'",
            "m": "AAA",
        },
        "file m",
    ),
    "template": (READ.format("'a/{}.txt'.format('it')"), {"a/it.txt": "AAA"}, "file a/it.txt"),
    "listed": (READ.format("next(Path('a').iterdir())"), {"a/it": "AAA"}, "file a/it"),
    "pattern": (READ.format("next(HERE.glob('a/**/i*'))"), {"a/it": "AAA"}, "file a/it"),
    "model folder": (
        "def f(row): return 'scorer'",
        {"scorer/config.json": "{}", "scorer/pooling/w": "AAA"},
        "file scorer/pooling/w",
    ),
    "only read": (READ.format("'m.x'.upper()"), {"M.X": "AAA"}, "file M.X"),
    "found by a glob": (READ.format("next(HERE.glob('*.txt'))"), {"a.txt": "AAA"}, "file a.txt"),
    "in a settings file": (
        in_setup("self.word = open(json.load(open('s.json'))['model']).read()"),
        {"s.json": '{"model": "q2/m.bin"}', "q2/m.bin": "AAA"},
        "file q2/m.bin",
    ),
    "for compiled code": (
        "def f(row): return f'q_v{len(row)}.bin'",
        {"q_v2.bin": "AAA"},
        "file q_v2.bin",
    ),
    "model in output": (
        "def f(row): return 'output'",
        {"output/config.json": "{}", "output/vocab.txt": "AAA"},
        "file output/vocab.txt",
    ),
    "beside a module": (
        in_setup("import my_p.a", "self.word = my_p.a.WORD"),
        {
            "my_p/a.py": "import pathlib\nWORD = pathlib.Path(__file__).with_name('m').read_text()",
            "my_p/m": "AAA",
        },
        "file m",
    ),
    "in a module's settings": (
        "import my_a\n" + READ.format("my_a.SETTINGS['model']"),
        {
            "my_a.py": "import json\nSETTINGS = json.load(open('s.json'))",
            "s.json": '{"model": "m.bin"}',
            "m.bin": "AAA",
        },
        "file m.bin",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_changed_module_or_file_is_refused_by_name_and_a_move_is_not(project, case):
    project.code, files, named = CASES[case]
    project.write(files)
    project.export()
    project.move()
    project.write({name: f"# Why\n{text}" for name, text in files.items() if name.endswith(".py")})
    assert project.export().shards_reused == 3
    project.write({name: text.replace("AAA", "BBB") for name, text in files.items()})
    with pytest.raises(UsageError, match=f"changed in step s: the {named}\\. If") as raised:
        project.export()
    assert project.export(version=version_in(raised)).shards_reused == 3


SETTINGS = {
    "scalar": ("W = os.environ['WORD']", "my_a.W", "global W of the module my_a"),
    "dict": ("W = {'w': os.environ['WORD']}", "my_a.W['w']", "global W of"),
    "beside a device": (
        "C = {'w': os.environ['WORD'], 'on': 'cuda', 'key': os.getenv('HF_TOKEN')}\nW = C['w']",
        "my_a.W",
        "global W of",
    ),
    "enum": (
        "import enum\nclass E(enum.Enum):\n    w = os.environ['WORD']\n"
        "    a, b, c, d, e, f, g, h, i, j, k, m = range(12)",
        "my_a.E.w.value",
        "global E of",
    ),
    "class": ("class W: w = os.environ['WORD']", "my_a.W.w", "global W of"),
    "configured": (
        "W = ''\ndef configure(w):\n    global W\n    W = w",
        "my_a.W\nmy_a.configure(Path('word').read_text())",
        "global W of",
    ),
}


@pytest.mark.parametrize("case", SETTINGS)
def test_a_setting_from_outside_the_source_is_refused_by_name(project, monkeypatch, case):
    module, result, named = SETTINGS[case]
    project.code = f"import my_a\ndef f(row): return {result}"
    project.write({"my_a.py": f"import os\n{module}", "word": "a"})
    monkeypatch.setenv("WORD", "a")
    assert [project.export().shards_reused for _ in range(2)] == [0, 3]
    project.write({"word": "b"})
    monkeypatch.setenv("WORD", "b")
    with pytest.raises(UsageError, match=f"the {named}"):
        project.export()


def test_a_modules_stopwatch_rank_and_caches_do_not_count(project, monkeypatch):
    project.code = "import my_a\ndef f(row): return my_a.word()"
    code = "import os, time\nT0 = time.time()\nR = os.environ['LOCAL_RANK']\nGPU = f'gpu{R}'\n"
    code += "SEEN, M = {}, None\ndef word():\n    global M\n    M = SEEN[T0] = GPU\n    return 'a'"
    project.write({"my_a.py": code})
    monkeypatch.setenv("LOCAL_RANK", "0")
    options = project.options()
    assert [rp2_utils.export("out", **options).shards_reused for _ in range(2)] == [0, 3]
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert project.export().shards_reused == 3


def test_a_worker_that_lacks_what_the_program_set_gives_no_row(project):
    project.write({"my_a.py": "CONFIG = {'min': 0}\ndef keep(row): return CONFIG['min']"})
    code = "import my_a, rp2_utils\nmy_a.CONFIG['min'] = 1\ntry: rp2_utils.export('out', "
    code += f"steps=rp2_utils.Keep(my_a.keep), **{SMALL | {'workers': 2, 'columns': 'doc_id'}})"
    code += "\nexcept rp2_utils.StepError as error: print(error)"
    assert "the global CONFIG of the module my_a is not" in python(code, cwd=project.root)


@pytest.mark.parametrize("path", ["'M'", "'m'.upper()"])
def test_a_model_that_changes_during_a_run_stops_it_and_new_work_takes_it(project, path):
    project.code = READ.format(path)
    project.write({"M": "AAA"})
    options = project.options()
    del options["workers"]
    first, second = (rp2_utils.TrainingStream(**options) for _ in range(2))
    assert {row["s"] for row in first} == {"AAA"}
    project.write({"M": "BBB"})
    for stream in (first, second):
        with pytest.raises(StepError, match="the file M is not the one"):
            list(stream)
    assert {row["s"] for row in rp2_utils.TrainingStream(**options)} == {"BBB"}


@pytest.mark.parametrize("path", ["'M'", "'m'.upper()"])
def test_a_model_that_the_step_once_fetched_counts_for_later_work(project, path):
    fetch = f"os.path.exists({path}) or Path({path}).write_text('AAA')"
    project.code = in_setup(fetch, f"self.word = open({path}).read()")
    project.export("trial")
    project.export()
    project.write({"M": "BBB"})
    with pytest.raises(UsageError, match="the file M"):
        project.export()


def test_a_word_that_is_a_folders_name_does_not_make_its_files_count(project):
    project.code = "def f(row): return str(['models', 'checkpoints', 'assets'])"
    files = ["models/run/model.safetensors", "assets/old.pkl", "assets/notes.md"]
    project.write(dict.fromkeys(files, "1"))
    os.mkdir("checkpoints")
    project.export()
    project.write(dict.fromkeys([*files, "checkpoints/config.json"], "2"))
    assert project.export().shards_reused == 3


def test_a_variable_that_the_step_reads_only_as_it_runs_may_change(project, monkeypatch):
    project.code = in_setup("self.word, self.batch = 'the', os.environ.get('BATCH_SIZE')")
    first = project.export()
    monkeypatch.setenv("BATCH_SIZE", "8")
    assert project.export().shards_reused == first.shards


def test_a_model_that_the_environment_names_counts(project, monkeypatch):
    project.code = in_setup("self.word = open(os.environ['SCORER']).read()")
    project.write({"a": "AAA", "b": "BBB"})
    monkeypatch.setenv("SCORER", "a")
    project.export()
    monkeypatch.setenv("SCORER", "b")
    with pytest.raises(UsageError, match="the file a"):
        project.export()


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the version holds on one Python")
def test_work_that_recorded_no_modules_needs_its_version_unless_it_is_a_finished_build(
    project, caplog
):
    project.code, files, _ = CASES["function"]
    project.write(files)
    # What the last release recorded for this step. A version is recorded in the same form.
    version = "auto-1cd825afc321f3c1"
    project.export(version=version)
    rp2_utils.build("built", **project.options(version))
    as_manifest_version_1(project.root / "built")
    with pytest.raises(UsageError, match=f'does not list.*version="{version}"'):
        project.export()
    assert rp2_utils.build("built", **project.options()).rows_kept == 14
    assert f'cannot be checked. If it is, give it version="{version}"' in caplog.text


def test_an_installed_library_does_not_count(project):
    project.code = (
        "import sys\nsys.path += [str(HERE / 'site-packages'), str(HERE / 'target')]\n"
        "import my_a, my_b\ndef f(row): return my_a.word() + my_b.word()"
    )
    record = {"target/b-1.dist-info/RECORD": "my_b.py,,", "target/b-1.dist-info/METADATA": ""}
    for word, reused in (("AAA", 0), ("BBB", 3)):
        code = WORD.replace("AAA", word)
        project.write({"site-packages/my_a.py": code, "target/my_b.py": code} | record)
        assert project.export().shards_reused == reused


def test_ordinary_strings_and_files_that_come_later_do_not_count(project):
    words = [".", "/", "..", "~", "/usr/", "data", "out", "out/manifest.json", "later", "flag"]
    words += ["/dev/zero"]
    project.code = f"def f(row): return str([*{words}, HERE, HERE / 'data', __file__])[:9]"
    project.write({"data/tokens.bin": "1", "notes.txt": "1", "flag": ""})
    project.export()
    os.remove("flag")
    project.write({"data/tokens.bin": "2", "notes.txt": "2", "later": "2"})
    assert project.export().shards_reused == 3
    settings = json.loads((project.root / "out/.rp2/export.json").read_text())["settings"]
    assert list(settings["step s"][1]["inputs"]["files"]) == ["flag"]


def test_files_that_lie_near_the_model_or_that_only_other_code_uses_do_not_count(project):
    project.code = in_setup(
        "import my_a; my_a.DEVICE = 'gpu'", "self.word = (HERE / 'models' / 'a.pt').read_text()"
    )
    code = "DEVICE = 'cpu'\nOUT = 'trained'\ndef train(): return OUT, 'rows.txt'"
    others = ["models/b.pt", "trained/config.json", "rows.txt"]
    project.write({"my_a.py": code, "models/a.pt": "AAA"} | dict.fromkeys(others, "1"))
    rp2_utils.export("out", **(options := project.options()))
    project.write(dict.fromkeys(others, "2"))
    assert rp2_utils.export("out", **options).shards_reused == 3


@pytest.mark.parametrize("job", [rp2_utils.export, rp2_utils.build])
def test_a_model_counts_though_a_first_try_failed_for_want_of_it(project, job):
    project.code, files, _ = CASES["relative"]
    with pytest.raises(StepError, match="FileNotFoundError"):
        job("out", **project.options())
    project.write(files)
    job("out", **project.options())
    project.write({"m.bin": "BBB"})
    with pytest.raises(UsageError, match=r"the file m\.bin"):
        job("out", **project.options())


def test_a_file_that_leaves_a_model_folder_is_a_change_and_a_new_one_is_not(project):
    project.code, files, _ = CASES["model folder"]
    project.write(files)
    project.export()
    (project.root / "scorer/pooling/w").rename(project.root / "scorer/v")
    with pytest.raises(UsageError, match=r"pooling/w \(gone\)\. If"):
        project.export()


def test_a_folder_with_too_many_files_to_compare_needs_a_version(project):
    project.code = CASES["listed"][0]
    project.write({f"a/{number}": "" for number in range(1001)})
    project.export()
    with pytest.raises(UsageError, match=r"folder of over 1,000 files \(a\)") as raised:
        project.export()
    assert project.export(version=version_in(raised)).shards_reused == 3


WRITERS = {
    "appends": "print(1, file=open(HERE / 'kept.txt', 'a'))",
    "replaces": "Path('t').write_text(os.urandom(9).hex()); os.replace('t', 'kept.txt')",
    "sqlite": "sqlite3.connect('kept.txt').execute(f'create table t{os.urandom(9).hex()} (a)')",
    "compiled": "import pyarrow as pa; pa.OSFile('kept.txt', 'w').write(os.urandom(9))",
    "in a model": "Path('scorer', os.urandom(9).hex()).write_text('1')",
}


@pytest.mark.parametrize("is_there", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_that_the_step_writes_does_not_count_and_its_model_still_does(
    project, writer, is_there
):
    project.code = in_setup(WRITERS[writer], "self.word = open('scorer/model.txt').read()")
    project.write({"scorer/model.txt": "AAA"} | ({"kept.txt": ""} if is_there else {}))
    for reused in (0, 3):
        assert [project.export(dest).shards_reused for dest in ("out", "second")] == [reused] * 2
    if writer != "in a model":
        project.move()
        assert [project.export(dest).shards_reused for dest in ("second", "out")] == [3, 3]
    project.write({"scorer/model.txt": "BBB"})
    with pytest.raises(UsageError, match=r"step s: the file scorer/model\.txt\. If"):
        project.export()


def test_a_database_that_the_step_only_reads_counts(project):
    import sqlite3

    project.code = in_setup(
        "self.word = str(list(sqlite3.connect('d').execute('select * from t')))"
    )
    database = sqlite3.connect("d", isolation_level=None)
    database.execute("create table t (a)")
    project.export()
    database.execute("insert into t values (1)")
    database.close()
    with pytest.raises(UsageError, match="the file d"):
        project.export()


@pytest.fixture
def logs_and_loads(project):
    project.code = in_setup(WRITERS["appends"], "self.word = open(HERE / 'm.bin').read()")
    project.write({"m.bin": "AAA", "kept.txt": ""})
    return project


def test_ranks_and_builds_allow_for_the_log_and_refuse_another_model(logs_and_loads):
    project = logs_and_loads
    project.export(rank=0, world_size=3)
    project.export(rank=1, world_size=3, workers=2)
    for _ in range(2):
        assert rp2_utils.build("built", **project.options()).rows_kept == 14
    project.write({"m.bin": "BBB"})
    with pytest.raises(UsageError, match=r"the file m\.bin"):
        project.export(rank=2, world_size=3)
    with pytest.raises(UsageError, match=r"the file m\.bin") as raised:
        rp2_utils.build("built", **project.options())
    assert rp2_utils.build("built", **project.options(version_in(raised))).rows_kept == 14


@pytest.mark.parametrize(
    "open_stream",
    [
        rp2_utils.TrainingStream,
        lambda **how: rp2_utils.load_dataset(streaming=True, **how)["train"],
    ],
    ids=["TrainingStream", "datasets"],
)
def test_a_checkpoint_allows_for_the_log_and_refuses_another_model(logs_and_loads, open_stream):
    def opened(version=None):
        options = logs_and_loads.options(version)
        del options["workers"]
        return open_stream(**options)

    def resumed(version=None):
        (stream := opened(version)).load_state_dict(state)
        return plain.ids(stream)

    next(rows := iter(first := opened()))
    state = json.loads(json.dumps(first.state_dict()))
    assert resumed() == (rest := plain.ids(rows))
    logs_and_loads.write({"m.bin": "BBB"})
    with pytest.raises(UsageError, match=r"the file m\.bin") as raised:
        resumed()
    assert resumed(version_in(raised)) == rest


def test_the_datasets_cache_is_built_again_only_for_another_model(logs_and_loads, tmp_path):
    def words():
        options = logs_and_loads.options() | {"split": "train", "cache_dir": str(tmp_path / "hf")}
        del options["workers"]
        return set(rp2_utils.load_dataset(**options)["s"]), Path("kept.txt").read_text().count("1")

    os.remove("kept.txt")
    assert words() == words() == ({"AAA"}, 1)
    logs_and_loads.write({"m.bin": "BBB"})
    assert words() == ({"BBB"}, 2)


def test_a_model_is_read_once_and_again_if_it_or_the_cache_changes(logs_and_loads):
    project = logs_and_loads
    project.export()
    code = "import sys, rp2_utils\nsys.addaudithook(lambda event, got: event == 'open' "
    code += "and str(got[0]).endswith('m.bin') and print('read'))\n"
    code += f"print(rp2_utils.export('out', **{project.options()}).shards_reused)"
    assert python(code) == "3\n"
    for entry in Path(os.environ["RP2_CACHE"]).glob("file-digests-1/*"):
        entry.write_text(entry.read_text().replace('["', '["0'))
    assert project.export().shards_reused == 3
    before = os.stat("m.bin")
    project.write({"m.bin": "BBB"})
    os.utime("m.bin", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UsageError, match=r"the file m\.bin"):
        project.export()


@pytest.mark.parametrize("case", ["function", "relative"])
def test_a_worker_with_another_module_or_model_gives_no_row(project, tmp_path, case):
    import cloudpickle

    project.code, files, named = CASES[case]
    project.write(files)
    options = project.options()
    del options["workers"]
    (tmp_path / "stream").write_bytes(cloudpickle.dumps(rp2_utils.TrainingStream(**options)))
    other = shutil.copytree(project.root, tmp_path / "other machine")
    for name, text in files.items():
        (other / name).write_text(text.replace("AAA", "BBB"))
    code = "import pickle, rp2_utils\ntry: print(next(iter(pickle.load(open('../stream', 'rb')))))"
    code += "\nexcept rp2_utils.StepError as error: print(error)"
    assert re.search(f"the {named}.* is not the one", python(code, cwd=other))


@pytest.mark.parametrize("source", [WORD, "WORD = 'AAA'\ndef word(): return WORD"])
def test_rows_of_a_module_that_was_edited_after_its_import_do_not_pass_for_new(project, source):
    project.code = CASES["imported by name"][0]
    project.write({"my_a.py": source})
    options = project.options()
    rp2_utils.export("first", **options)
    project.write({"my_a.py": source.replace("AAA", "BBB")})
    rp2_utils.export("out", **options)
    assert {row["s"] for row in plain.exported(Path("out"))} == {"AAA"}
    with pytest.raises(UsageError, match="the module my_a"):
        project.export()
