"""Finding a tokenizer's files, on a disk or the Hub, and what they say of its tokens."""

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

from rp2_utils.errors import UsageError, missing_extra, storage_errors
from rp2_utils.kernels.tokenizer import (
    BYTES,
    BYTES_END,
    Outline,
    Tokenizer,
    load,
    sha256_of_definition,
    without_dropout,
)
from rp2_utils.reports import advise
from rp2_utils.storage.hub_repository import HubRepository

_NAME_BOTH = "pass both --eos-token and --bos-token, which may be none"
_OTHER_WAYS = "a folder, a tokenizer.json or bytes"
_CHAT_TEMPLATE = "chat_template.jinja"
_DEFINITION, _CONFIGS = "tokenizer.json", ("tokenizer_config.json", "config.json")
log = logging.getLogger("rp2_utils")


@dataclass(frozen=True)
class TokenizerFiles:
    """A tokenizer, and what its files say about its vocabulary and special tokens."""

    tokenizer: Tokenizer
    vocabulary: dict[str, int]
    # Reads a JSON file beside the tokenizer, by name. It gives {} if there is no such file.
    config: Callable[[str], dict[str, Any]]
    # The Hub's name or an absolute folder, as `AutoTokenizer.from_pretrained` takes them.
    home: str = BYTES
    # Whether `home` would load this tokenizer, which it does only if the file is tokenizer.json.
    is_found_at_home: bool = False
    outline: Outline = field(default_factory=Outline)
    # Finds a file beside the tokenizer, by name.
    find: Callable[[str], Path | None] = lambda _: None

    def contents(self) -> dict[str, bytes]:
        """The files from which `AutoTokenizer` loads it, by name. `bytes` has none."""
        if self.tokenizer.definition is None:
            return {}
        contents = {_DEFINITION: self.tokenizer.definition.encode()}
        for name in _CONFIGS:
            try:
                contents |= (
                    {name: _without_paths(path.read_bytes())} if (path := self.find(name)) else {}
                )
            except (UsageError, OSError) as error:
                log.warning("The build keeps no copy of the tokenizer's %s: %s", name, error)
        return contents

    def paths(self) -> list[Path]:
        """The files of `contents`, as they are on this machine."""
        found: list[Path] = []
        for name in (_DEFINITION, *_CONFIGS):
            with suppress(UsageError):
                found += filter(None, [self.find(name)])
        return found

    @property
    def unknown_id(self) -> int | None:
        model = self.outline.model
        return model.unk_id if model.unk_token is None else self.vocabulary.get(model.unk_token)

    @property
    def special_ids(self) -> set[int]:
        tokens = (one["content"] for one in self.outline.added_tokens if one.get("special"))
        return {self.vocabulary[token] for token in tokens if token in self.vocabulary}

    def asks_for_start_token(self) -> bool:
        """Either file may ask: which one counts depends on the version of `transformers`."""
        in_definition = _put_first_by(self.outline.post_processor or {})
        return bool(in_definition or self.config("tokenizer_config.json").get("add_bos_token"))

    def start_token(self) -> str | None:
        """The start token that the tokenizer's files name, whether or not they ask for it."""
        if token := _put_first_by(self.outline.post_processor or {}):
            return token
        return self._named_in_configs("bos_token")

    def chat_template(self) -> str:
        """The text of the tokenizer's chat templates. It is empty if there are none."""
        if templates := self.config("tokenizer_config.json").get("chat_template"):
            return str(templates)
        path = self.find(_CHAT_TEMPLATE)
        with storage_errors(path):
            return path.read_text(encoding="utf-8", errors="replace") if path else ""

    def id_of(self, option: str, token: str) -> int:
        if token not in self.vocabulary:
            raise UsageError(
                f"{option}: {token!r} is not in the vocabulary of {self.tokenizer.name}. "
                f"Give one of its special tokens with --{option.replace('_', '-')}."
            )
        return self.vocabulary[token]

    def end_token(self) -> str:
        """The end token that the tokenizer's files name. It is never guessed."""
        if not (token := self._named_in_configs("eos_token")):
            raise UsageError(
                f"tokenizer {self.tokenizer.name}: its tokenizer_config.json and config.json do "
                "not name one end token of its vocabulary. Pass eos_token (--eos-token)."
            )
        return token

    def _named_in_configs(self, role: str) -> str | None:
        if token := self.config("tokenizer_config.json").get(role):
            return _spelling(token)
        number = self.config("config.json").get(f"{role}_id")
        numbers = number if isinstance(number, list) else [number]
        found = [token for token, its_number in self.vocabulary.items() if its_number in numbers]
        return found[0] if len(found) == 1 else None


def open_tokenizer(name: str, known_as: str | None = None) -> TokenizerFiles:
    """Find and load a tokenizer: `bytes`, a file, a folder, or a name on the Hub.

    BPE dropout is taken out of its definition, which thereby gets another SHA-256, so that no work
    with random ids is reused. `known_as` is the SHA-256 in a finished build's manifest. If the file
    has that one, it keeps it, though dropout is off all the same.
    """
    if name.lower() == BYTES:
        config = {"eos_token": BYTES_END}
        return TokenizerFiles(Tokenizer(BYTES, None, 256), {BYTES_END: 256}, lambda _: config)
    try:
        import tokenizers
    except ImportError as error:
        raise missing_extra("tokenizer", "tokens", error) from None
    local = Path(os.path.expanduser(name))

    @cache
    def find(file: str) -> Path | None:
        if not local.exists():
            repository, _, revision = name.partition("@")
            on_hub = HubRepository("tokenizer", name, repository, revision or None, _OTHER_WAYS)
            return on_hub.file(file)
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
        outline = msgspec.json.decode(definition, type=Outline)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UsageError(f"tokenizer {path} cannot be read ({error}). Fetch it again.") from None
    if sha256_of_definition(definition) != known_as:
        definition = without_dropout(definition)
    try:
        loaded = load(definition)
        vocabulary = loaded.get_vocab()
    except Exception as error:  # the library raises plain Exception
        raise UsageError(
            f"tokenizer {name} cannot be loaded by tokenizers {tokenizers.__version__} ({error}). "
            f"Check that it is a {_DEFINITION}, or install another version of tokenizers."
        ) from None
    if outline.model.dropout:
        advise("The BPE dropout of tokenizer %s is turned off, so that ids are not random.", name)
    tokenizer = Tokenizer(name, definition, max(vocabulary.values(), default=0))
    tokenizer.use(loaded)
    home = os.path.abspath(path.parent) if local.exists() else name.partition("@")[0]
    read = cache(lambda file: _read_config(find(file)))
    is_found_at_home = path.name == _DEFINITION
    return TokenizerFiles(tokenizer, vocabulary, read, home, is_found_at_home, outline, find)


def _without_paths(config: bytes) -> bytes:
    """`transformers` may note where a tokenizer was saved, and a build gets published."""

    def without_paths(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if not _is_path(key, value)}

    with suppress(ValueError, RecursionError):
        if (fields := json.loads(config, object_hook=without_paths)) != json.loads(config):
            return json.dumps(fields, indent=2).encode()
    return config


def _is_path(key: str, value: object) -> bool:
    if not (isinstance(value, str) and key.endswith(("_path", "_file", "_dir"))):
        return False
    # ORG/NAME is a name on the Hub.
    return value.startswith(("/", "~", ".")) or value.count("/") > key.endswith("name_or_path")


def _read_config(path: Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{path} cannot be read ({error}). Fix it, or {_NAME_BOTH}.") from None


def _spelling(token: object) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def _put_first_by(processor: dict[str, Any]) -> str | None:
    """The special token that a post-processor puts before the text, if any."""
    match processor:
        case {"single": [{"SpecialToken": {"id": str(token)}}, *_]} | {"cls": [str(token), _]}:
            return token
    return next(filter(None, map(_put_first_by, processor.get("processors", ()))), None)
