"""Choosing the tokens that start and end a build's documents. A doubtful choice is the user's."""

import re
import shlex
from dataclasses import replace

from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.steps.tokenizer_files import TokenizerFiles
from rp2_utils.stored.manifests import BuildManifest, TokenizerUsed
from rp2_utils.token_builds.formats import LLMC

_NONE = "none"
# Tokens as `_plain` spells them. Those that end a text are in the order in which they are offered.
_TEXT_ENDS = ("endoftext", "endofsentence", "eos", "eostoken", "/s", "eod")
_TURN_ENDS = ("imend", "eotid", "eomid", "endofturn", "endofturntoken")


def start_and_end(
    files: TokenizerFiles, options: Options, earlier: BuildManifest | None
) -> tuple[str | None, str]:
    """The start token, if any, and the end token. `earlier` is DEST's manifest, if it has one."""
    if options.format == LLMC:
        return None, _divider(files, options, earlier)
    return _start_and_end(files, options, earlier)


def _divider(files: TokenizerFiles, options: Options, earlier: BuildManifest | None) -> str:
    """The one token that an llmc build has before each document.

    As in llm.c's own files, that is the start token if there is one, and else the end token.
    """
    start, end = options.bos_token, options.eos_token
    if start and start.lower() != _NONE:
        if end and end != start:
            raise UsageError(
                "format llmc has one token before each document, and none after it. Keep either "
                "bos_token (--bos-token) or eos_token (--eos-token)."
            )
        files.id_of("bos_token", start)
        return start
    if not (start or end or (earlier and earlier.complete)) and (
        doubt := _doubt_about_start(files)
    ):
        raise UsageError(f"tokenizer {files.tokenizer.name}: {doubt}")
    return _start_and_end(files, replace(options, bos_token=_NONE), earlier)[1]


def _start_and_end(
    files: TokenizerFiles, options: Options, earlier: BuildManifest | None
) -> tuple[str | None, str]:
    start, end = options.bos_token, options.eos_token or files.end_token()
    recorded = earlier.tokenizer if earlier else None
    is_finished = earlier and earlier.complete
    # Many vocabularies have the word "none", which a finished build may have been given.
    is_finished_with_it = is_finished and recorded and recorded.bos_token == start
    if start and start.lower() == _NONE and not is_finished_with_it:
        start = None
    if is_finished:
        return start, end
    if end.lower() == _NONE:
        raise UsageError(
            "eos_token cannot be none, since trainers find the end of a document by it. Name a "
            "token, or leave eos_token (--eos-token) out."
        )
    doubts = [
        None if options.eos_token else _doubt_about_end(files, end),
        None if options.bos_token else _doubt_about_start(files),
    ]
    if any(doubts):
        is_begun = recorded and recorded.sha256 == files.tokenizer.sha256
        to_continue = _how_to_continue(recorded) if recorded and is_begun else ""
        raise UsageError(
            f"tokenizer {files.tokenizer.name}: {' Also, '.join(filter(None, doubts))}{to_continue}"
        )
    return start, end


def _doubt_about_end(files: TokenizerFiles, end: str) -> str | None:
    if _plain(end) in _TEXT_ENDS:
        return None
    added = {_plain(one["content"]): one["content"] for one in files.outline.added_tokens}
    likely = next((added[name] for name in _TEXT_ENDS if name in added), None)
    # A token of another name ends a turn if the chat template writes it, and a text has its own.
    if _plain(end) not in _TURN_ENDS and not (likely and _chat_template_writes(files, end)):
        return None
    choice = f"most likely --eos-token {shlex.quote(likely)}" if likely else "with --eos-token"
    return (
        f"its end token, {end!r}, ends a turn of a chat, and not a document. Pass the base model's "
        f"as eos_token, {choice}. To keep this one, pass --eos-token {shlex.quote(end)}."
    )


def _doubt_about_start(files: TokenizerFiles) -> str | None:
    if not files.asks_for_start_token():
        return None
    return (
        "its files ask for a start token before each text. If your model has one, pass it as "
        f"bos_token (--bos-token {shlex.quote(files.start_token() or 'TOKEN')}). For documents "
        f"with an end token alone, pass --bos-token {_NONE}."
    )


def _how_to_continue(recorded: TokenizerUsed) -> str:
    flags = ["--eos-token", recorded.eos_token, "--bos-token", recorded.bos_token or _NONE]
    return (
        f" The unfinished build in DEST continues with {shlex.join(flags)}. With other tokens, it "
        "starts over."
    )


def _chat_template_writes(files: TokenizerFiles, end: str) -> bool:
    template = files.chat_template()
    return end in template or "eos_token" in template


def _plain(token: str) -> str:
    """The token without brackets and dividers, in which models differ: `<|im_end|>` is imend."""
    return re.sub(r"[^a-z/]", "", token.lower())
