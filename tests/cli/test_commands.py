import fcntl
import json
import os
import pty
import struct
import subprocess
import termios

import pytest

import rp2_utils
from rp2_utils.cli.main import COMMANDS
from tests.support.running import command, python, rp2


@pytest.mark.parametrize("words", [[], ["index"], *(one.name.split() for one in COMMANDS)], ids=str)
def test_every_help_has_an_example(words):
    done = rp2(*words, "--help")
    assert done.returncode == 0
    assert f"rp2 {' '.join(words)}" in done.stdout.partition("example:")[2]


def test_the_public_surface_is_documented_and_has_a_function_for_each_command():
    assert {one.function.__name__ for one in COMMANDS} < set(rp2_utils.__all__)
    assert all(getattr(rp2_utils, name).__doc__ for name in rp2_utils.__all__)


@pytest.mark.parametrize(
    ("words", "unneeded"),
    [
        (["plan"], {"numpy", "pyarrow", "requests"}),
        (["export", "out", "--source=demo", "--filter=c4", "--layout=typed"], {"pandas", "polars"}),
    ],
)
def test_commands_import_only_what_they_need(words, unneeded, tmp_path):
    code = (
        "import sys; from rp2_utils.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    )
    loaded = set(python(code, *words, cwd=tmp_path).split())
    assert "rp2_utils.corpus.shard" in loaded
    assert not loaded & {"datasets", "torch", *unneeded}


@pytest.mark.parametrize("words", [["out", "--dedupe"], ["--dedupe", "selection", "out"]], ids=str)
def test_dedupe_works_with_or_without_a_value_and_the_report_adds_up(words, tmp_path):
    done = rp2("export", "--source", "demo", "--json", *words, cwd=tmp_path)
    report = json.loads(done.stdout)
    assert (done.returncode, report["dest"]) == (0, str(tmp_path / "out"))
    assert report["rows_read"] - report["dropped"]["duplicate"] == report["rows_written"] > 0


def test_a_list_flag_given_twice_means_both():
    done = rp2("plan", "--languages", "it", "--languages", "de", "--config", "sample-10B", "--json")
    assert json.loads(done.stdout)["shards"] == 2 * 84 * 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["download", "out"], "about 200 TB"),
        (["export", "out"], "--all"),
        (["export", "--source", "demo"], "DEST is missing"),
        (["export", "out", "--source", "demo", "--workers", "none"], "whole number"),
        (["export", "out", "--source", "absent"], "absent does not exist"),
        (["export", "out", "--source", "demo", "--langauges=en"], "Did you mean --languages?"),
        (["export", "out", "--source", "demo", "--overwrite"], "See rp2 export --help"),
        (["export", "out", "--source", "demo", "--no-dedupe"], "See rp2 export --help"),
        (["index", "refresh", ".", "spare"], "See rp2 index refresh --help"),
        (["stats", "--source", "demo", "--samples", "3"], "Add --html"),
        (["verify", "."], "holds no documents"),
    ],
)
def test_bad_usage_exits_2_with_the_cure_and_no_traceback(words, message, tmp_path, host):
    # Should a refusal ever break, the request would go to our own server.
    done = rp2(*words, cwd=tmp_path, env=os.environ | {"HTTPS_PROXY": host.url})
    assert (done.returncode, done.stdout, os.listdir(tmp_path)) == (2, "", [])
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_closed_pipe_ends_the_urls_quietly():
    with subprocess.Popen(
        command("plan", "--urls"), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout.readline().endswith(b"/documents/2014-15/0000/en_head.json.gz\n")
        process.stdout.close()
        assert process.stderr.read() == b""


def test_progress_is_a_bar_on_a_terminal_and_a_line_in_a_log(tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    subprocess.run(command("download", tmp_path / "a", "--source=demo"), stderr=theirs, check=True)
    shown = os.read(ours, 1 << 16).decode()
    assert all(part in shown for part in ("\rdownload: 100%|", "9/9", "<00:00", "B/s"))
    logged = rp2("download", tmp_path / "b", "--source=demo").stderr
    assert (logged.count("\n"), "9/9" in logged, "|" in logged) == (1, True, False)


@pytest.mark.parametrize(
    ("words", "cure"),
    [(["--filter=gopher", "--filter=c4"], "extends"), (["--source=a", "--source=b"], "Keep one")],
)
def test_two_values_for_an_option_that_takes_one_are_refused(words, cure, tmp_path):
    done = rp2("plan", *words)
    assert (done.returncode, cure in done.stderr) == (2, True)
    assert rp2("plan", "--filter=c4", "--filter=c4").returncode == 0


def test_the_line_recipe_says_where_it_departs_from_c4_and_its_override_works(tmp_path):
    lines = rp2("recipes", "c4-lines").stdout.splitlines()
    (tmp_path / "five.toml").write_text("\n".join(x[1:] for x in lines if x.startswith("#   ")))
    rp2_utils.export(tmp_path / "out", source="demo", filter=tmp_path / "five.toml")
    rules = json.loads((tmp_path / "out/manifest.json").read_text())["recipe"]["lines"]["en"]
    assert [rule["min"] for rule in rules if rule["name"] == "num_words"] == [5]


def test_warnings_and_errors_spell_out_terminal_escapes(mirror, tmp_path, caplog):
    (mirror / "documents/2023-06/0000/\x1b[2Jen_head.json").touch()
    done = rp2("export", tmp_path / "out", "--source", mirror)
    assert "\\x1b[2Jen_head" in done.stderr and "\x1b" not in done.stderr
    with pytest.raises(rp2_utils.UsageError) as raised:
        rp2_utils.export(tmp_path / "out", source=tmp_path / "\x1b]0;title\x07")
    rp2_utils.plan(source=mirror)
    assert "\\x1b[2J" in caplog.messages[0] and "\x1b" not in str(raised.value)


def test_quiet_shows_no_progress_json_has_ok_and_help_has_headings(tmp_path, capfd):
    done = rp2("export", tmp_path / "a", "--source=demo", "--quiet", "--json")
    assert (done.stderr, json.loads(done.stdout)["ok"]) == ("", True)
    rp2_utils.download(tmp_path / "b", source="demo", progress=False)
    assert capfd.readouterr().err == ""
    assert all(
        f"\n{name}:\n" in rp2("export", "--help").stdout for name in ("Which rows", "Network")
    )


def test_a_plan_says_how_far_each_language_falls_short():
    done = rp2("plan", "--snapshots=2023-06", "--shards=0", "--tokens=100B", "--mix=en=1,it=1")
    assert "  about 49.9 billion short of the budget (en)\n" in done.stdout


def test_a_build_says_what_it_does_not_hold(tmp_path):
    rp2("export", "pool", "--source=demo", cwd=tmp_path)
    assert "holds an export" in rp2("build", "pool", "--source=demo", cwd=tmp_path).stderr
    first, again = (rp2("build", "out", "--source=pool", cwd=tmp_path) for _ in range(2))
    assert "It holds text. For tokens" in first.stdout
    assert "nothing that its source has gained" in again.stderr
