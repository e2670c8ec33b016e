import pytest

import rp2_utils


@pytest.mark.parametrize(
    ("text", "is_title"),
    [
        ("English\nthe\nErnst", True),
        ("italiano\nil\nla", True),
        ("My list\nthe\nof", True),
        ("Ernst\nOrdnung\nab\naber\nals", False),
        ("de\nla\nel", False),
        ("fra\ntra", False),
    ],
)
def test_a_first_line_that_looks_like_a_title_gets_a_warning(tmp_path, caplog, text, is_title):
    (tmp_path / "stopwords").mkdir()
    (tmp_path / "stopwords/it.txt").write_text(text)
    rp2_utils.TrainingStream(source="demo", languages="it", compute="all", word_lists=tmp_path)
    assert ("If it is a title" in caplog.text) == is_title
