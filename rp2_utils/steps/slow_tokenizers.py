"""The notice that a large job would tokenise much faster with version 1 of `tokenizers`."""

from rp2_utils.kernels.tokenizer import Tokenizer, is_version_1
from rp2_utils.reports import advise

# Bytes of text for each second of a core, with 0.2x and with 1. See docs/performance.md.
OLD_BYTES_A_SECOND, NEW_BYTES_A_SECOND = 1.1e6, 39e6
# A job whose workers each tokenise for less than this is not worth a second installation.
_LONG_SECONDS = 300


def is_slow(tokenizer: Tokenizer | None) -> bool:
    return bool(tokenizer and tokenizer.definition is not None and not is_version_1())


def tell_of_faster_version(text_bytes: float, workers: int | None, note: str = "") -> None:
    """For a job with a slow tokenizer, and this much text still to do."""
    import tokenizers

    if text_bytes / OLD_BYTES_A_SECOND / (workers or 1) > _LONG_SECONDS:
        advise(
            "This job may tokenise about %s GB of text. That takes about %s core-hours with "
            "tokenizers %s, and would take %s with version 1, for the same ids. To get that "
            "version, install rp2_utils in an environment without transformers. In a checkout, "
            "run `uv tool install '.[tokens,text]'` or `pipx install '.[tokens,text]'`, with any "
            "other extras that the job needs. For steps of your own, use pip in a new venv.%s",
            _rounded(text_bytes / 1e9),
            _rounded(text_bytes / OLD_BYTES_A_SECOND / 3600),
            tokenizers.__version__,
            _rounded(text_bytes / NEW_BYTES_A_SECOND / 3600),
            note,
        )


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"
