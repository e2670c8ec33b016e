"""What the command line offers, and how much it prints."""

import re

import pytest

from rp2_utils.cli.main import COMMANDS, main
from tests.support.running import rp2
from tools.fetch_models import GPT2, folder_of


def help_of(capsys, *words):
    with pytest.raises(SystemExit):
        main([*words, "--help"])
    return capsys.readouterr().out


def test_the_commands_come_in_the_order_of_the_work_with_upkeep_last(capsys):
    names = re.findall(r"^    (\S+)", help_of(capsys), re.M)
    work = ["plan", "download", "stats", "export", "near-dedupe", "build", "inspect"]
    assert [name for name in names if name in work] == work
    assert names[-3:] == ["verify", "withdraw", "index"] and len(names) == len(COMMANDS)


@pytest.mark.parametrize(
    ("command", "offered", "not_offered"),
    [
        ("export", ["--rank", "'selection'"], ["megatron"]),
        ("near-dedupe", ["--workers"], ["--rank", "--world-size", "megatron"]),
        ("build", ["--dedupe", "megatron"], ["selection"]),
        ("stats", ["--dedupe"], ["selection"]),
        ("download", ["A mirror"], ["an export"]),
        ("withdraw", ["Cancel a download", "--exclude"], []),
    ],
)
def test_a_commands_help_offers_only_what_it_accepts(capsys, command, offered, not_offered):
    text = " ".join(help_of(capsys, command).split())
    assert [word for word in offered + not_offered if word in text] == offered


def test_near_dedupe_takes_no_ranks(tmp_path):
    done = rp2("near-dedupe", tmp_path / "a", "--source=demo", "--rank=0", "--world-size=1")
    assert (done.returncode, "unrecognized arguments: --rank" in done.stderr) == (2, True)


def test_a_build_takes_no_for_dedupe(tmp_path):
    words = ["--source=demo", "--languages=es", "--dedupe", "false"]
    assert rp2("build", tmp_path / "b", *words).returncode == 0


def test_stats_prints_its_comparison_first_and_all_signals_only_if_asked():
    words = ["stats", "--source=demo", "--languages=it", "--filter=c4"]
    short, full = rp2(*words).stdout, rp2(*words, "--quantiles=0.1,0.9").stdout
    for printed in (short, full):
        assert [line.split()[0] for line in printed.splitlines()[:3]] == ["Kept", "all", "c4"]
    assert re.search(r"^it +5% +50% +95% +null$", short, re.M)
    assert re.search(r"^it +10% +90% +null$", full, re.M)
    assert "add --quantiles" in short and "--quantiles" not in rp2(*words, "--quiet").stdout
    assert (short.count("  rps_"), full.count("  rps_")) == (1, 35)


def test_quiet_silences_advice_and_not_what_bears_on_the_rows(tmp_path):
    words = ["--source=demo", "--dedupe", "--format=nanotron", "--tokenizer"]
    (own := tmp_path / "own.json").write_bytes((folder_of(GPT2) / "tokenizer.json").read_bytes())
    loud, quiet = (
        rp2("build", tmp_path / name, *words, own, "--eos-token=<|endoftext|>", *flags).stderr
        for name, flags in (("a", []), ("b", ["--quiet"]))
    )
    assert "nanotron cannot load" in loud and "read: 100% 8/8" in loud
    assert ["listed as missing" in line for line in quiet.splitlines()] == [True]
