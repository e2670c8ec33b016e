"""The names of the quality signals, and the languages for which each exists."""

DOCUMENT_SIGNALS = (
    "ccnet_length",
    "ccnet_original_length",
    "ccnet_nlines",
    "ccnet_original_nlines",
    "ccnet_language_score",
    "ccnet_perplexity",
    "ccnet_bucket",
    "rps_doc_curly_bracket",
    "rps_doc_ldnoobw_words",
    "rps_doc_lorem_ipsum",
    "rps_doc_stop_word_fraction",
    "rps_doc_ut1_blacklist",
    *(f"rps_doc_frac_chars_dupe_{n}grams" for n in range(5, 11)),
    *(f"rps_doc_frac_chars_top_{n}gram" for n in range(2, 5)),
    "rps_doc_frac_all_caps_words",
    "rps_doc_frac_lines_end_with_ellipsis",
    "rps_doc_frac_no_alph_words",
    "rps_doc_frac_unique_words",
    "rps_doc_mean_word_length",
    "rps_doc_num_sentences",
    "rps_doc_symbol_to_word_ratio",
    "rps_doc_unigram_entropy",
    "rps_doc_word_count",
    "rps_doc_ml_palm_score",
    "rps_doc_ml_wikipedia_score",
    "rps_doc_ml_wikiref_score",
    "rps_doc_books_importance",
    "rps_doc_openwebtext_importance",
    "rps_doc_wikipedia_importance",
)
LINE_SIGNALS = (
    "rps_lines_ending_with_terminal_punctution_mark",  # spelled so in the data
    "rps_lines_javascript_counts",
    "rps_lines_num_words",
    "rps_lines_numerical_chars_fraction",
    "rps_lines_start_with_bulletpoint",
    "rps_lines_uppercase_letter_fraction",
)
ALL_SIGNALS = DOCUMENT_SIGNALS + LINE_SIGNALS

# Signals that are a document's own fields, as numbers.
FIELD_SIGNALS = {
    name: name.removeprefix("ccnet_") for name in ALL_SIGNALS if name.startswith("ccnet_")
}
# Signals that can be computed only with a word list, and the folder of each one's lists.
LIST_SIGNALS = {"rps_doc_stop_word_fraction": "stopwords", "rps_doc_ldnoobw_words": "ldnoobw"}
# Signals that need models or lists which the producer's repository does not hold.
NOT_COMPUTED = (
    "rps_doc_ut1_blacklist",
    *(
        name
        for name in ALL_SIGNALS
        if name.startswith("rps_doc_ml_") or name.endswith("_importance")
    ),
)

_ENGLISH_ONLY = {
    "rps_doc_ml_palm_score",
    "rps_doc_ml_wikiref_score",
    "rps_doc_books_importance",
    "rps_doc_openwebtext_importance",
}


def short_name(signal: str) -> str:
    return signal.removeprefix("rps_doc_").removeprefix("rps_lines_")


SPELLINGS = {spelling: name for name in ALL_SIGNALS for spelling in (name, short_name(name))}


def exists_in(signal: str, language: str) -> bool:
    """False where the producer left the signal null for the whole language."""
    if language == "en":
        return signal != "rps_doc_ml_wikipedia_score"
    return signal not in _ENGLISH_ONLY
