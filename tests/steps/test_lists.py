"""What a line of a list may be, and which documents it matches, in `exclude` and in a recipe."""

import gzip
import os
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rp2_utils
from rp2_utils import UsageError
from rp2_utils.steps.entries import DIGEST, DOMAIN, ID, PREFIX, SITES, URL, Entries, url_key
from rp2_utils.steps.entry import parse_entry, plain_entry
from rp2_utils.steps.list_files import MOST_BYTES, MOST_LINES, ListFile
from rp2_utils.steps.recipe_files import load_recipe
from tests.support import corpora
from tests.support.running import export_rows
from tools import made_up

AN_ID = f"{corpora.PLAIN}.json.gz/2"
A_DIGEST = "sha1:" + "ABCDEFG2" * 4
URLS = [
    "https://example.org/",
    "http://Example.ORG:80/Page/",
    "https://example.org/page",
    "https://example.org/Page?id=1#top",
    "https://www.example.org:8080/a#b",
    "https://notexample.org/Page",
    "https://xn--mnchen-3ya.de/stra%c3%9fe",
    "https://plumless.example/",
    "https://xn--strae-oqa.example/",
    "https://strasse.example/",
    "https://blog.example.org/user/ann",
    "https://www.example.org/user/ann/1,2",
    "https://example.org/user",
    "https://example.org/users/%7Ebob",
    "https://xn--h2brj9c.example/",
]


def saved(tmp_path, data, name="list"):
    (path := tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def recipe_with(path, key="block_file"):
    return saved(path.parent, f"domains.{key} = '{path.name}'", "mine.toml")


def in_recipe(path):
    return load_recipe(str(recipe_with(path))).block.entries


def matched(entries):
    ids = [f"{corpora.PLAIN}.json.gz/{number}" for number in range(len(URLS))]
    return sorted(place for place, _ in entries.hits(ids, URLS, [None, A_DIGEST]))


@pytest.fixture(params=[Entries.in_file, in_recipe], ids=["exclude", "recipe"])
def read(request, tmp_path):
    """Reads a list in each of the two ways."""
    return lambda *content: request.param(saved(tmp_path, *content))


@pytest.mark.parametrize(
    ("line", "hit"),
    [
        ("example.org", [0, 1, 2, 3, 4, 10, 11, 12, 13]),
        ("0.0.0.0 localhost WWW.example.org  # in hosts form", [0, 1, 2, 3, 4, 11, 12, 13]),
        ("*.org", [0, 1, 2, 3, 4, 5, 10, 11, 12, 13]),
        ("example.org/?", [0]),
        ("HTTPS://EXAMPLE.org/Page#other", [1]),
        ("https://www.example.org/page", [2]),
        ('"example.org/Page/?id=1",,', [3]),
        ("example.org/Page?id=2", []),
        ("example.org:8080/a", [4]),
        ("example.org/user/ann/1,2", [11]),
        ("example.org/users/~bob", [13]),
        ("München.de", [6]),
        ("https://münchen.de/straße", [6]),
        ("straße.example", [8]),
        ("strasse.example", [9]),
        ("भारत.example", [14]),
        ("example.org/user/*", [11, 12]),
        ("http://www.example.org/user*", [11, 12, 13]),
        ("example.org/Page?id=*", [3]),
        ("example.org/*", [0, 1, 2, 3, 4, 11, 12, 13]),
        ("example.org:8080/*", [4]),
        ("example.org:81/*", []),
        ("0.0.0.0 org strasse.example", [9]),
        ("münchen.de/straß*", [6]),
        ("buckeroo.example", []),  # it has the CRC of plumless.example
        ("buckeroo.example\nplumless.example", [7]),
    ],
)
def test_what_an_entry_matches(read, line, hit):
    assert zlib.crc32(b"buckeroo.example") == zlib.crc32(b"plumless.example")
    assert matched(read(line)) == hit


@pytest.mark.parametrize("line", ["example.org/", "http://example.org", "https://example.org/"])
def test_an_address_with_no_path_is_a_page_to_exclude_and_a_site_to_a_recipe(
    tmp_path, caplog, line
):
    assert matched(Entries.in_file(saved(tmp_path, line))) == [0]
    assert in_recipe(saved(tmp_path, line)).names.to_pylist() == ["example.org"]
    assert not caplog.text
    in_recipe(saved(tmp_path, f"{line}\nexample.com/page"))
    assert "names its whole site" in caplog.text


def test_ids_and_digests_are_typed_in_any_case_and_are_not_for_a_recipe(tmp_path):
    lines = [f"{A_DIGEST.swapcase()}  # {AN_ID} https://a.example/1,2", f"{AN_ID.upper()}  # a,b"]
    entries = Entries.in_file(saved(tmp_path, "\n".join(lines)))
    assert (set(entries.names.to_pylist()), matched(entries)) == ({A_DIGEST, AN_ID}, [1, 2])
    for line in (*lines, A_DIGEST):
        with pytest.raises(UsageError, match=r"mine\.toml: .*line 2: .*alone\. .*--exclude"):
            in_recipe(saved(tmp_path, f"a.example\n{line}"))


def test_a_list_can_be_taken_apart_by_kind(tmp_path):
    lines = {DOMAIN: "plumless.example", PREFIX: "example.org/user/*", URL: URLS[5]}
    lines |= {ID: AN_ID, DIGEST: A_DIGEST}
    entries = Entries.in_file(saved(tmp_path, "\n".join(lines.values())))
    assert {kind: entries.only(kind).names[0].as_py() for kind in entries.kinds} == lines
    sites = entries.only(*SITES)
    assert (matched(sites), sites.only(URL, ID)) == ([7, 11, 12], None)
    assert (
        Entries.joined([entries.only(ID, URL, DIGEST), sites, sites]).digest() == entries.digest()
    )


def test_the_key_of_a_url_never_changes():
    """Pools hold hashes of these."""
    keys = {
        "HTTP://me@WWW.Example.org.:443/A/?q=B/#top": "//example.org/A?q=B",
        "example.org:8080/a//?": "//example.org:8080/a",
        "https://www.www.Straße.example/ß %c3%9f%7e%2f|%,": (
            "//www.xn--strae-oqa.example/%C3%9F%20%C3%9F~%2F%7C%"
        ),
        "https://m%C3%BCnchen.de": "//xn--mnchen-3ya.de",
        "https://a_b.☃.example:81/": "//a_b.xn--n3h.example:81",
        "http://[::1]:80/a": "//[::1]/a",
        "a.example/%21%24%27%28%29%2a%2c%3a%40%3b%ff?%2c": "//a.example/!$'()*,:@%3B%FF?%2C",
        "a.example/e%cc%81/e\u0301/%2f%cc%87": "//a.example/%C3%A9/%C3%A9/%2F%CC%87",
        "": "//",
    }
    assert {url: url_key(url) for url in keys} == keys


def test_every_job_applies_a_recipe_s_addresses(tmp_path):
    documents = [
        made_up.document(corpora.SHARD, number, f"Text {number}.")
        | {"url": url, "source_domain": url.split("/")[2]}
        for number, url in enumerate(URLS)
    ]
    made_up.write_lines(tmp_path / "in", corpora.SHARD, "documents", documents)
    pool = tmp_path / "pool"
    rp2_utils.export(pool, source=tmp_path / "in", layout="typed", columns="doc_id,meta,length")
    for number, (text, hit, shown) in enumerate(
        [
            ("straße.example\nwww.notexample.org", [5, 8], "notexample.org"),
            ("straße.example\nexample.org/user/*\nexample.org/page", [2, 8, 11, 12], URLS[2]),
        ]
    ):
        listed = saved(tmp_path, text)
        options = {"source": pool, "filter": recipe_with(listed)}
        rows = export_rows(tmp_path / f"blocked{number}", columns="url", layout="typed", **options)
        assert [row["url"] for row in rows] == [u for n, u in enumerate(URLS) if n not in hit]
        assert rp2_utils.stats(**options).recipes["mine"].kept.rows == len(rows)
        [failed] = rp2_utils.show(f"{corpora.PLAIN}.json.gz/{hit[0]}", **options).fails
        assert (failed.rule, failed.value) == ("domain_blocked", shown)
        options["filter"] = recipe_with(listed, "allow_file")
        rows = export_rows(tmp_path / f"allowed{number}", columns="url", layout="typed", **options)
        assert [row["url"] for row in rows] == [URLS[n] for n in hit]


def test_inline_entries_are_read_like_a_file_s_and_block_lists_add_up(tmp_path):
    recipe_with(saved(tmp_path, "straße.example"))
    child = "extends = 'mine.toml'\ndomains.block = ['de', 'Example.org/user/*']"
    block = load_recipe(str(saved(tmp_path, child, "child.toml"))).block
    assert matched(block.entries) == [6, 8, 11, 12]


HOSTS = b"""# Title: mine
127.0.0.1 localhost localhost.localdomain local
127.0.1.1 laptop
255.255.255.255\tbroadcasthost
fe80::1%lo0 localhost
0.0.0.0 0.0.0.0

0.0.0.0 a.example  B.example#two
"""


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("hosts", HOSTS),
        ("hosts.txt", b"\xef\xbb\xbf" + HOSTS.upper().replace(b"\n", b"\r\n")),
        ("hosts.GZ", gzip.compress(HOSTS)),
        ("domains.gz", gzip.compress(b"b.example\ra.example\r*.a.example.")),
        ("column.csv", b'"a.example",,\n,,\n b.example;\n'),
    ],
    ids=range(5),
)
def test_a_list_means_the_same_however_it_was_saved(read, name, data):
    assert sorted(read(data, name).names.to_pylist()) == ["a.example", "b.example"]


def test_a_list_may_be_a_pipe():
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as file:
        file.write("strasse.example")
        file.close()
        assert matched(Entries.in_file(Path(f"/dev/fd/{reading}"))) == [9]


def test_every_entry_of_a_long_list_finds_its_document(tmp_path):
    urls = [f"https://site{number}.example/{number % 7}/page" for number in range(120_000)]
    forms = (lambda url: url.split("/")[2], lambda url: url, lambda url: f"{url[:-2]}*")
    named = [(number, forms[number % 3](urls[number])) for number in range(0, len(urls), 2)]
    entries = Entries.in_file(saved(tmp_path, "\n".join(name for _, name in named)))
    assert sorted(entries.hits([], urls)) == named


STARTS = ["", "0.0.0.0 ", "0.0.0.0 0.0.", "0.0.0.0 localhost.", "https://", "http://www.", A_DIGEST]
PIECES = [
    "a.org",
    "a.org/",
    "a.org/b",
    "0.0",
    "localdomain",
    *"./?A*,~ #",
    " # a,b",
    "%7e",
    ":80",
    "@",
]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(STARTS), st.lists(st.sampled_from(PIECES), max_size=4))
def test_the_quick_way_to_read_a_line_gives_what_the_general_one_does(start, pieces):
    if entry := plain_entry(line := start + "".join(pieces)):
        written = ListFile(Path("list"), False).written_on(line, 1)
        assert list(map(parse_entry, written)) == [entry]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nWebsite\nexample.org", "line 2: 'Website' .* If it is a title, put # before it"),
        ("My block list\na.example", "line 1: 'My block list' is no domain"),
        ("example.org\n\ntwo words.org", "line 3"),
        ("“example.org”", "line 1"),
        ("example.org, example.com", "line 1"),
        ("example.org,DMCA", "line 1: .* table"),
        ("2023-07/0000/en_head.json.gz/3", "line 1"),
        ("2023-06/0000/en_head", "line 1"),
        ("sha1:" + "0f" * 20, "32 characters of base32"),
        ("https://example.org/a b", "line 1"),
        ("https://example.org*", "line 1"),
        ('"https://example.org/a","DMCA"', "line 1"),
        ("https://example.org/a,https://example.org/b", "line 1"),
        ("# url,why\nhttps://a.example/1,DMCA\n\nhttps://a.example/2,GDPR", "is a table"),
        ("https://a.example/1;DMCA\nhttps://a.example/2;", "is a table"),
        ("a.example/1,DMCA\na.example/2,DMCA\na.example/3\nb.example\nc.example", "is a table"),
        ("a.example/1|DMCA\na.example/2|DMCA", "is a table"),
        ("a.example/1;reason=DMCA\na.example/2;reason=DMCA", "is a table"),
        ("example.org/*/x", "line 1: .* write it as %2A"),
        ("8.8.8.0/24  # why", "line 1: .* each IP address of the range"),
        ("example.org/user/*#why", "line 1: .* space before the #"),
        ("example.org?id=7", r"'example.org\?\.\.\.' .* slash before the question mark"),
        (A_DIGEST[5:], "put sha1: before it"),
        ("# nothing", "names nothing"),
    ],
)
def test_a_line_that_is_no_entry_is_refused_with_the_cause(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.gz", gzip.compress(HOSTS)[:-9], "a.gz is not a whole gzip file"),
        ("a.gz", HOSTS, "a.gz is not a whole gzip file"),
        ("a.txt", gzip.compress(HOSTS), "a.txt is not UTF-8.*gzipped"),
        ("a.gz", gzip.compress(b"a.example\n" + b"a" * (2 << 20)), "line 2 is over 1 MiB"),
    ],
    ids=range(4),
)
def test_a_file_that_is_no_list_is_refused_with_the_cause(read, name, data, message):
    with pytest.raises(UsageError, match=message):
        read(data, name)


@pytest.mark.parametrize(("text", "message"), [("Domain", "line 1"), (None, "No such file")])
def test_a_bad_list_is_refused_before_any_transfer(host, listing, tmp_path, out, text, message):
    path = saved(tmp_path, text) if text else tmp_path / "absent"
    for option in ({"exclude": path}, {"filter": recipe_with(path)}):
        with pytest.raises(UsageError, match=message):
            rp2_utils.export(out, source=host.url, listing=listing, **option)
    assert not host.log and not out.exists()


def test_urls_may_hold_commas_if_the_file_is_plainly_no_table(read, caplog):
    assert matched(read(f'"{URLS[11]}"\n"https://a.example/1,2"')) == [11]
    assert not caplog.text
    assert matched(read(f"strasse.example\n{URLS[11]}")) == [9, 11]
    assert "has URLs with a comma, a semicolon or a |, first on line 2" in caplog.text
    assert len(read("a.example/1;id=1\na.example/2,3\na.example/4\na.example/5")) == 4


@pytest.mark.parametrize(
    "spellings",
    [("Foo_(bar)", "Foo_%28bar%29"), ("it's", "it%27s"), ("a,b", "a%2Cb"), ("\xe9", "e%CC%81")],
)
def test_a_path_matches_however_it_is_escaped(read, spellings):
    urls = [f"https://a.example/{one}/x" for one in spellings]
    for entry in (*urls, *(f"{url[:-1]}*" for url in urls)):
        assert [place for place, _ in read(entry).hits([], urls)] == [0, 1]


def test_a_recipe_refuses_a_page_that_only_a_fragment_tells_from_its_site(tmp_path):
    with pytest.raises(UsageError, match=r"line 1: .* would name its whole site"):
        in_recipe(saved(tmp_path, "https://example.org/#!/post/1"))


def test_a_finished_build_s_list_may_hold_patterns(tmp_path):
    path = saved(tmp_path, "example.org/*/x\n8.8.8.0/24")
    entries = Entries.in_file(path, is_for_finished_build=True)
    assert len(entries) == 2


# The cap is on what the process may add to itself, whatever its libraries have reserved.
UNDER_A_CAP = """
import pathlib, resource, sys
from rp2_utils.steps.entries import Entries
pages = int(open("/proc/self/statm").read().split()[0])
cap = pages * resource.getpagesize() + 260 * 10**6
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for name in sys.argv[1:]:
    try:
        Entries.in_file(pathlib.Path(name))
    except Exception as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_list_past_the_limit_is_refused_unparsed_and_in_little_memory(tmp_path):
    title = gzip.compress(b"A title, which parsing would refuse first\n")
    long_lines = gzip.compress(b"https://a.example/%b\n" % (b"a" * 981) * 1000)
    short_lines = gzip.compress(b"a.b\n" * 100_000)
    paths = [
        saved(tmp_path, title + long_lines * 2000, "large.gz"),
        saved(tmp_path, title + short_lines * (MOST_LINES // 100_000), "many.gz"),
        saved(tmp_path, "", "large.txt"),
    ]
    os.truncate(paths[2], MOST_BYTES + 1)
    command = [sys.executable, "-c", UNDER_A_CAP, *paths]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.count("over the limit of 200 MB of text or 8,000,000 lines") == 3
    assert "For an allow list, export the same source once with each part" in printed


def test_a_long_list_reaches_each_worker_whole(corpus, tmp_path):
    others = (f"other{number}.example" for number in range(150_000))
    path = saved(tmp_path, "\n".join([*others, *(f"site{n}.example" for n in range(4))]))
    options = {"layout": "typed", "columns": "source_domain", "workers": 2}
    rows = export_rows(tmp_path / "out", source=corpus, filter=recipe_with(path), **options)
    assert {row["source_domain"] for row in rows} == {"site4.example"}
