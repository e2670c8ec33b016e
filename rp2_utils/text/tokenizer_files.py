"""Finding a tokenizer's files, and its special tokens in them."""

import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from rp2_utils.errors import UsageError, missing_extra
from rp2_utils.text.tokenizer import BYTES, Tokenizer, is_version_1, load

_DEFINITION = "tokenizer.json"
_BYTES_END = "<|end|>"
log = logging.getLogger("rp2_utils")


class _Model(msgspec.Struct):
    dropout: float | None = None
    unk_id: int | None = None
    unk_token: str | None = None


class _Outline(msgspec.Struct):
    """The parts of a tokenizer.json that we read ourselves."""

    model: _Model = msgspec.field(default_factory=_Model)
    added_tokens: list[dict[str, Any]] = []
    post_processor: dict[str, Any] | None = None


@dataclass(frozen=True)
class TokenizerFiles:
    tokenizer: Tokenizer
    vocabulary: dict[str, int]
    # The content of a JSON file beside the tokenizer, which is empty if there is no such file.
    config: Callable[[str], dict[str, Any]]
    # The Hub's name or an absolute folder, as `AutoTokenizer.from_pretrained` takes them.
    home: str = BYTES
    is_found_at_home: bool = False
    outline: _Outline = field(default_factory=_Outline)

    @property
    def unknown_id(self) -> int | None:
        model = self.outline.model
        return model.unk_id if model.unk_token is None else self.vocabulary.get(model.unk_token)

    @property
    def special_ids(self) -> set[int]:
        tokens = (one["content"] for one in self.outline.added_tokens if one.get("special"))
        return {self.vocabulary[token] for token in tokens if token in self.vocabulary}

    def start_token(self) -> str | None:
        """The one that the files would put before each text."""
        with suppress(UsageError):  # this is only for advice, so it needs no config
            config = self.config("tokenizer_config.json")
            if config.get("add_bos_token") is False:
                return None
            if config.get("add_bos_token") and config.get("bos_token"):
                return _spelling(config["bos_token"])
        return _put_first_by(self.outline.post_processor or {})

    def id_of(self, option: str, token: str) -> int:
        if token not in self.vocabulary:
            raise UsageError(
                f"{option}: {token!r} is not in the vocabulary of {self.tokenizer.name}. "
                f"Give one of its special tokens with --{option.replace('_', '-')}."
            )
        return self.vocabulary[token]

    def end_token(self) -> str:
        """The one that the files name. It is never guessed."""
        if token := self.config("tokenizer_config.json").get("eos_token"):
            return _spelling(token)
        number = self.config("config.json").get("eos_token_id")
        numbers = number if isinstance(number, list) else [number]
        found = [token for token, its_number in self.vocabulary.items() if its_number in numbers]
        if len(found) != 1:
            raise UsageError(
                f"tokenizer {self.tokenizer.name}: its tokenizer_config.json and config.json do "
                "not name one end token of its vocabulary. Pass eos_token (--eos-token)."
            )
        return found[0]


def _spelling(token: object) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def _put_first_by(processor: dict[str, Any]) -> str | None:
    match processor:
        case {"single": [{"SpecialToken": {"id": str(token)}}, *_]} | {"cls": [str(token), _]}:
            return token
    return next(filter(None, map(_put_first_by, processor.get("processors", ()))), None)


def open_tokenizer(name: str) -> TokenizerFiles:
    if name.lower() == BYTES:
        config = {"eos_token": _BYTES_END}
        return TokenizerFiles(Tokenizer(BYTES, None, 256), {_BYTES_END: 256}, lambda _: config)
    try:
        import tokenizers
    except ImportError as error:
        raise missing_extra("tokenizer", "tokens", error) from None
    local = Path(os.path.expanduser(name))

    def find(file: str) -> Path | None:
        if not local.exists():
            return _from_hub(name, file)
        if local.is_file() and file == _DEFINITION:
            return local
        path = local / file if local.is_dir() else local.with_name(file)
        return path if path.is_file() else None

    if (path := find(_DEFINITION)) is None:
        raise UsageError(
            f"tokenizer {name} has no {_DEFINITION}. Make one with transformers: "
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
        )
    try:
        definition = path.read_text(encoding="utf-8-sig")
        outline = msgspec.json.decode(definition, type=_Outline)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UsageError(f"tokenizer {path} cannot be read ({error}). Fetch it again.") from None
    no_dropout = f'Set "dropout" to null in a copy of {path}, and give that.'
    try:
        loaded = load(definition)
        vocabulary = loaded.get_vocab()
    except Exception as error:  # the library raises plain Exception
        other = f"Check that it is a {_DEFINITION}, or install another version of tokenizers."
        raise UsageError(
            f"tokenizer {name} cannot be loaded by tokenizers {tokenizers.__version__} ({error}). "
            f"{no_dropout if outline.model.dropout else other}"
        ) from None
    if outline.model.dropout:
        log.warning(
            "Tokenizer %s has BPE dropout, so each run gives other ids. %s", name, no_dropout
        )
    if not is_version_1():
        log.warning(
            "tokenizers %s is installed. Version 1 gives the same ids over ten times as fast: pip "
            'install "tokenizers>=1", in an environment where nothing needs the older one.',
            tokenizers.__version__,
        )
    tokenizer = Tokenizer(name, definition, max(vocabulary.values(), default=0))
    tokenizer.use(loaded)
    home = os.path.abspath(path.parent) if local.exists() else name.partition("@")[0]
    read = cache(lambda file: _read_config(find(file)))
    return TokenizerFiles(tokenizer, vocabulary, read, home, path.name == _DEFINITION, outline)


def _read_config(path: Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{path} cannot be read ({error}). Mend it, or pass eos_token.") from None


def _from_hub(name: str, file: str) -> Path | None:
    import huggingface_hub
    from huggingface_hub import utils

    repository, _, pinned = name.partition("@")
    revision = pinned or None
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))
    except utils.GatedRepoError:
        raise UsageError(
            f"tokenizer {repository} is gated. Ask for access on its page on the Hub, and set "
            "HF_TOKEN to a token of that account which may read gated repositories."
        ) from None
    except utils.RevisionNotFoundError:
        raise UsageError(
            f"tokenizer {repository} has no revision {revision or 'main'} on the Hub. Give one of "
            "its commits, tags or branches after an @."
        ) from None
    except Exception as error:  # its errors derive from those of whichever HTTP client it uses
        reason: BaseException = error
        if isinstance(error, utils.LocalEntryNotFoundError):
            # Offline, only the cache can say whether the Hub lacks the file.
            if huggingface_hub.try_to_load_from_cache(repository, file, revision=revision):
                return None
            reason = error.__cause__ or error  # its own text blames the connection, even for a 403
        elif isinstance(error, utils.EntryNotFoundError):
            return None
        cause = " ".join(str(reason).split())[:300]
        raise UsageError(
            f"tokenizer {name} is no file or folder here, and the Hub did not give its {file} "
            f"({cause}). Check the name and HF_TOKEN, or give a folder, a tokenizer.json or bytes."
        ) from None
