import pytest

from tests.support import classifiers, plain


@pytest.fixture(scope="session")
def labelled(corpus):
    texts = [row["raw_content"] for row in plain.rows(corpus)]
    return [("hq" if len(text) % 2 else "cc", text) for text in texts]


@pytest.fixture(scope="session")
def model(labelled, tmp_path_factory):
    """Shared, so never changed."""
    return classifiers.train(tmp_path_factory.mktemp("model") / "q.bin", labelled, wordNgrams=2)
