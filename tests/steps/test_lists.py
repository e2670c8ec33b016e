"""What a line of a list may be, and which documents it matches."""

import zlib

import pytest

import rp2_utils
from rp2_utils import UsageError
from rp2_utils.steps.entries import Entries
from tests.support import corpora
from tests.support.running import export_rows
from tools import made_up

URLS = [
    "https://example.org/",
    "http://Example.ORG:80/Page/",
    "https://example.org/page",
    "https://example.org/Page?id=1#top",
    "https://www.example.org:8080/a#b",
    "https://notexample.org/Page",
    "https://xn--mnchen-3ya.de/stra%c3%9fe",
    "https://plumless.example/",
]


@pytest.mark.parametrize(
    ("line", "hit"),
    [
        ("example.org", [0, 1, 2, 3, 4]),
        ("0.0.0.0 localhost WWW.example.org  # in hosts form", [0, 1, 2, 3, 4]),
        ("*.org", [0, 1, 2, 3, 4, 5]),
        ("example.org/", [0]),
        ("http://example.org", [0]),
        ("HTTPS://EXAMPLE.org/Page#other", [1]),
        ('"example.org/Page/?id=1",,', [3]),
        ("example.org/Page?id=2", []),
        ("www.example.org:8080/a", [4]),
        ("München.de", [6]),
        ("https://münchen.de/straße", [6]),
        (f"{corpora.PLAIN.upper()}.JSON.GZ/2", [2]),
        ("buckeroo.example", []),  # it has the CRC of plumless.example
    ],
)
def test_what_an_entry_matches(tmp_path, line, hit):
    assert zlib.crc32(b"buckeroo.example") == zlib.crc32(b"plumless.example")
    documents = [made_up.document(corpora.SHARD, n, "a") | {"url": u} for n, u in enumerate(URLS)]
    made_up.write_lines(tmp_path / "in", corpora.SHARD, "documents", documents)
    (tmp_path / "list").write_text(line)
    options = {"source": tmp_path / "in", "layout": "typed", "columns": "url"}
    rows = export_rows(tmp_path / "out", exclude=tmp_path / "list", **options)
    assert [row["url"] for row in rows] == [url for n, url in enumerate(URLS) if n not in hit]


def test_every_entry_of_a_long_list_finds_its_document(tmp_path):
    hosts = [f"site{number}.example" for number in range(140_000)]
    (path := tmp_path / "list.txt").write_text("\n".join(hosts[::2]))
    assert Entries.in_file(path).hits([], hosts) == list(enumerate(hosts))[::2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Domain\nexample.org", "line 1: 'Domain' is no domain, URL or id"),
        ("example.org\n\ntwo words.org", "line 3"),
        ("example.org#comment", "line 1"),
        ("example.org, example.com", "line 1"),
        ("2023-07/0000/en_head.json.gz/3", "line 1"),
        ("2023-06/0000/en_head", "line 1"),
        ("https://example.org/a b", "line 1"),
        ('"https://example.org/a","DMCA"', "line 1"),
        ("https://example.org/a,https://example.org/b", "line 1"),
        ("0.0.0.0 localhost\n0.0.0.0 spam host", "line 2: 'spam'"),
        ("# nothing", "names nothing"),
        (None, "No such file"),
    ],
)
def test_a_bad_list_is_refused_before_any_transfer(host, listing, tmp_path, out, text, message):
    if text:
        (tmp_path / "list").write_text(text)
    with pytest.raises(UsageError, match=message):
        rp2_utils.export(out, source=host.url, listing=listing, exclude=tmp_path / "list")
    assert not host.log and not out.exists()
