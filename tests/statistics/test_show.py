import pytest

import rp2_utils
from rp2_utils import UsageError
from tests.support import corpora, plain
from tests.support.corpora import PLAIN
from tests.support.running import rp2
from tools import made_up


def test_it_gives_the_document_and_every_rule_it_fails_from_its_shard_alone(host, corpus, tmp_path):
    rp2_utils.export(tmp_path, source=corpus, filter="lucie", **corpora.ONLY_PLAIN)
    kept, most = plain.ids(plain.exported(tmp_path)), 0
    for record in (one for one in plain.records(corpus) if PLAIN in one["doc_id"]):
        report = rp2_utils.show(record["doc_id"], source=host.url, filter="lucie")
        assert (report.text, report.fields["url"]) == (record["raw_content"], record["url"])
        assert report.signals["rps_doc_word_count"] == record["signals"]["rps_doc_word_count"][0][2]
        assert (not report.fails) == (record["doc_id"] in kept)
        most = max(most, len(report.fails))
    assert (most > 2, host.requests(PLAIN)) == (True, host.log)


def test_the_command_names_removed_lines_and_its_text_cannot_act_on_a_terminal(tmp_path):
    made_up.write_corpus(tmp_path, {PLAIN: ["It stays. It does. It will.\n\x1b[2JMenu"]})
    shown = rp2("show", f"{PLAIN}.json.gz/0", "--source", tmp_path, "--filter=c4-lines").stdout
    assert ("\x1b" in shown, "\\x1b[2JMenu" in shown) == (False, True)
    assert "lines.num_words: removes line 2 (it asks for min 3)" in shown


@pytest.mark.parametrize(
    ("doc_id", "message"), [(PLAIN, "no doc_id"), (f"{PLAIN}.json.gz/23", "among its 23")]
)
def test_an_id_that_names_no_document_is_refused(corpus, doc_id, message):
    with pytest.raises(UsageError, match=message):
        rp2_utils.show(doc_id, source=corpus)
