"""Finding a tokenizer's files, and its end token in them."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rp2_utils.errors import UsageError, missing_extra
from rp2_utils.text.tokenizer import BYTES, Tokenizer, is_version_1, load

_DEFINITION = "tokenizer.json"
_BYTES_END = "<|end|>"
log = logging.getLogger("rp2_utils")


@dataclass(frozen=True)
class TokenizerFiles:
    tokenizer: Tokenizer
    vocabulary: dict[str, int]
    # The content of a JSON file beside the tokenizer, which is empty if there is no such file.
    config: Callable[[str], dict[str, Any]]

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
            return str(token.get("content") if isinstance(token, dict) else token)
        number = self.config("config.json").get("eos_token_id")
        numbers = number if isinstance(number, list) else [number]
        found = [token for token, its_number in self.vocabulary.items() if its_number in numbers]
        if len(found) != 1:
            raise UsageError(
                f"tokenizer {self.tokenizer.name}: its tokenizer_config.json and config.json do "
                "not name one end token of its vocabulary. Pass eos_token (--eos-token)."
            )
        return found[0]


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
        loaded = load(definition)
        vocabulary = loaded.get_vocab()
    except Exception as error:  # the library raises plain Exception
        raise UsageError(f"tokenizer {path} cannot be read ({error}). Fetch it again.") from None
    if not is_version_1():
        log.warning(
            "tokenizers %s is installed. Version 1 gives the same ids over ten times as fast: pip "
            'install "tokenizers>=1", in an environment where nothing needs the older one.',
            tokenizers.__version__,
        )
    tokenizer = Tokenizer(name, definition, max(vocabulary.values(), default=0))
    tokenizer.use(loaded)
    return TokenizerFiles(tokenizer, vocabulary, lambda file: _read_config(find(file)))


def _read_config(path: Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{path} cannot be read ({error}). Mend it, or pass eos_token.") from None


def _from_hub(name: str, file: str) -> Path | None:
    import huggingface_hub
    from huggingface_hub.utils import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except Exception as error:  # its errors derive from those of whichever HTTP client it uses
        if isinstance(error, LocalEntryNotFoundError):
            # Offline, only the cache can say whether the Hub lacks the file.
            if huggingface_hub.try_to_load_from_cache(name, file) is not None:
                return None
        elif isinstance(error, EntryNotFoundError):
            return None
        cause = str(error).strip().partition("\n")[0][:200]
        raise UsageError(
            f"tokenizer {name} is no file or folder here, and the Hub did not give its {file} "
            f"({cause}). Check the name and HF_TOKEN, or give a folder, a tokenizer.json or bytes."
        ) from None
