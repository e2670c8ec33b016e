"""Encoding and decoding text with a tokenizer."""

import hashlib
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rp2_utils.errors import Rp2Error, missing_extra
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints

BYTES = "bytes"
BYTES_END = "<|end|>"
# Some tokenizers cache without bound, so one is loaded afresh after this many bytes of text.
_RELOAD_AFTER = 1 << 29
# The library aborts its process when memory runs out, so a text of more bytes than this is encoded
# in a separate process. Version 0.2x needs up to 430 times a text's size in memory, and version 1
# up to 20 times.
_LARGE_TEXT, _LARGE_TEXT_IN_VERSION_1 = 10**6, 16 * 10**6
# That process's return code when memory runs out: the library aborts, or the kernel kills it.
_OUT_OF_MEMORY = (-signal.SIGABRT, -signal.SIGKILL)

# Gives an array of ids, or an `Encoding` of version 1. See `_ids_in`.
Encode = Callable[[str], Any]


class _Loaded(threading.local):
    """A thread's own copy of the library's tokenizer. It is never pickled."""

    encode: Encode | None = None
    text_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Loaded, ()


@dataclass(frozen=True)
class Tokenizer:
    """Encodes texts. It can be pickled, and each thread loads the library's tokenizer itself."""

    name: str
    # The content of tokenizer.json, or None for the built-in `bytes`.
    definition: str | None = field(repr=False)
    highest_id: int
    _loaded: _Loaded = field(default_factory=_Loaded, init=False, compare=False)

    @property
    def sha256(self) -> str:
        return sha256_of_definition(self.definition or BYTES)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint16 if self.highest_id < 1 << 16 else np.int32)

    def use(self, loaded: Any) -> Encode:
        """Make this thread encode with the result of `load`. Loading again can take a second."""
        encode = _encoder(loaded)
        self._loaded.encode, self._loaded.text_bytes = encode, 0
        return encode

    def encode(
        self,
        texts: pa.Array,
        name_of: Callable[[int], str],
        start_id: int | None,
        end_id: int,
    ) -> tuple[NDArray[Any], Ints]:
        """The ids of all texts end to end, and the offsets at which each text's ids begin.

        A text gets these ids around it, and no other special token.
        """
        encoded, before = self._each(texts, name_of), int(start_id is not None)
        offsets = arrays.offsets_of(encoded) + np.arange(len(texts) + 1) * (before + 1)
        ids = np.empty(offsets[-1], self.dtype)
        for one, (start, stop) in zip(encoded, pairwise(offsets.tolist()), strict=True):
            ids[start + before : stop - 1] = _ids_in(one)
        ids[offsets[1:] - 1] = end_id
        if before:
            ids[offsets[:-1]] = start_id
        return ids, offsets

    def lengths(self, texts: pa.Array, name_of: Callable[[int], str]) -> Ints:
        """Each text's number of ids, with no special token."""
        return np.diff(arrays.offsets_of(self._each(texts, name_of)))

    def _each(self, texts: pa.Array, name_of: Callable[[int], str]) -> list[Any]:
        """What `Encode` gives for each text. `name_of` names the text at an index, for errors.

        With no other work between them, these calls keep the library's tables in the processor's
        cache, and are as fast as its `encode_batch` on one thread.
        """
        data, offsets = arrays.bytes_of(texts)
        if self.definition is None:
            return [data[start:stop] for start, stop in pairwise(offsets.tolist())]
        loaded = self._loaded
        if loaded.text_bytes > _RELOAD_AFTER:
            loaded.encode = None  # frees the old one first
        encode = loaded.encode or self.use(load(self.definition))
        loaded.text_bytes += texts.nbytes
        large = _LARGE_TEXT_IN_VERSION_1 if is_version_1() else _LARGE_TEXT
        sizes, ids = np.diff(offsets).tolist(), []
        for place, (text, size) in enumerate(zip(texts.to_pylist(), sizes, strict=True)):
            try:
                ids.append(_encode_apart(self.definition, text) if size > large else encode(text))
            except MemoryError:
                upgrade = (
                    "" if is_version_1() else 'install "tokenizers>=1", which needs far less, '
                )
                raise Rp2Error(
                    f"{name_of(place)}: memory ran out while its {size / 1e6:.1f} MB of text were "
                    f"tokenised. Give the job more memory or fewer workers, {upgrade}or drop long "
                    "documents with a filter."
                ) from None
            except Exception as error:  # the library raises plain Exception
                raise Rp2Error(
                    f"{name_of(place)}: tokenizer {self.name} cannot encode it ({error}). Use "
                    "another tokenizer, or drop the document with a filter."
                ) from None
        return ids


class _Model(msgspec.Struct):
    dropout: float | None = None
    unk_id: int | None = None
    unk_token: str | None = None


class Outline(msgspec.Struct):
    """The parts of a tokenizer.json that we read ourselves."""

    model: _Model = msgspec.field(default_factory=_Model)
    added_tokens: list[dict[str, Any]] = []
    post_processor: dict[str, Any] | None = None


def decoder_of(definition: str | None) -> Callable[[list[int]], str]:
    """A function from ids to text, in which special tokens are spelled out. None is for `bytes`."""
    if definition is None:
        spellings = [*(bytes([number]) for number in range(256)), BYTES_END.encode()]
        return lambda ids: b"".join(spellings[one] for one in ids).decode(errors="replace")
    try:
        loaded = load(definition)
    except ImportError as error:
        raise missing_extra("decoding", "tokens", error) from None
    return lambda ids: str(loaded.decode(ids, skip_special_tokens=False))


def sha256_of_definition(definition: str) -> str:
    return hashlib.sha256(definition.encode()).hexdigest()


def without_dropout(definition: str) -> str:
    """The definition itself, unless it has BPE dropout, which would make the ids random."""
    if not msgspec.json.decode(definition, type=Outline).model.dropout:
        return definition
    fields = json.loads(definition)
    fields["model"]["dropout"] = None
    return json.dumps(fields, ensure_ascii=False)


def load(definition: str) -> Any:
    """The library's tokenizer, ready to encode. Version 1 must compile it first."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(without_dropout(definition))
    return tokenizer.compile() if is_version_1() else tokenizer


def is_version_1() -> bool:
    """Whether the installed `tokenizers` has the interface of version 1, and not that of 0.2x."""
    import tokenizers

    return hasattr(tokenizers.Tokenizer, "compile")


def _encoder(tokenizer: Any) -> Encode:
    """A function that encodes one text, so that the library starts no threads of its own.

    Text that spells a special token is encoded as ordinary text.
    """
    if is_version_1():
        return lambda text: tokenizer.encode(
            text,
            add_special_tokens=False,
            encode_special_tokens=True,
            padding=None,
            truncation=None,
        )
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return lambda text: np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int64)


def _ids_in(encoded: Any) -> NDArray[Any]:
    return encoded if isinstance(encoded, np.ndarray) else np.from_dlpack(encoded.ids_dlpack)


def _encode_apart(definition: str, text: str) -> NDArray[Any]:
    """Encode a text in a new process, so that running out of memory does not end this one.

    The process is not forked, because this one has threads.
    """
    done = subprocess.run(
        [sys.executable, "-P", "-c", f"import {__name__} as module; module._serve()"],
        input=pickle.dumps((definition, text)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    if done.returncode in _OUT_OF_MEMORY:
        raise MemoryError
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(last_line or f"its process ended with status {done.returncode}")
    return np.frombuffer(done.stdout, np.uint32)


def _serve() -> None:
    """The main function of the process that `_encode_apart` starts."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort would dump gigabytes
    try:
        definition, text = pickle.load(sys.stdin.buffer)
        sys.stdout.buffer.write(_ids_in(_encoder(load(definition))(text)).astype(np.uint32).data)
    except MemoryError:
        os.abort()
