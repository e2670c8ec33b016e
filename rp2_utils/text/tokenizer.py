"""From texts to token ids, with either interface of the `tokenizers` library."""

import hashlib
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rp2_utils.errors import Rp2Error
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints

BYTES = "bytes"
Encode = Callable[[str], NDArray[Any]]
# Some tokenizers cache without bound, so one is loaded afresh after this many bytes of text.
_RELOAD_AFTER = 1 << 29
# The library aborts its process when memory runs out, so a text past this many bytes is encoded in
# another. Version 0.2x takes up to 430 times a text's size, and version 1 up to 20 times.
_LARGE_TEXT, _LARGE_TEXT_IN_VERSION_1 = 10**6, 16 * 10**6
# How that process then ends: by the library's abort, or at the hands of the kernel.
_OUT_OF_MEMORY = (-signal.SIGABRT, -signal.SIGKILL)


class _Loaded(threading.local):
    """A thread's own copy of the library's tokenizer. It is never pickled."""

    encode: Encode | None = None
    text_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Loaded, ()


@dataclass(frozen=True)
class Tokenizer:
    name: str
    # The content of tokenizer.json, or None for the built-in `bytes`.
    definition: str | None = field(repr=False)
    highest_id: int
    _loaded: _Loaded = field(default_factory=_Loaded, init=False, compare=False)

    @property
    def sha256(self) -> str:
        return hashlib.sha256((self.definition or BYTES).encode()).hexdigest()

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint16 if self.highest_id < 1 << 16 else np.int32)

    def use(self, loaded: Any) -> Encode:
        """Makes this thread encode with what `load` gave, since loading can take a second."""
        encode = _encoder(loaded)
        self._loaded.encode, self._loaded.text_bytes = encode, 0
        return encode

    def encode(
        self, texts: pa.Array, name_of: Callable[[int], str] = lambda _: "a document"
    ) -> tuple[NDArray[Any], Ints]:
        """All ids end to end, and where each text's begin. No special token is added.

        `name_of` names the text at some place, for an error.
        """
        if self.definition is None:
            data, offsets = arrays.bytes_of(texts)
            return data.astype(self.dtype), offsets
        loaded = self._loaded
        if loaded.text_bytes > _RELOAD_AFTER:
            loaded.encode = None  # frees the old one first
        encode = loaded.encode or self.use(load(self.definition))
        loaded.text_bytes += texts.nbytes
        large = _LARGE_TEXT_IN_VERSION_1 if is_version_1() else _LARGE_TEXT
        sizes, ids = np.diff(arrays.bytes_of(texts)[1]).tolist(), []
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
        joined = np.concatenate([np.empty(0, self.dtype), *ids], dtype=self.dtype, casting="unsafe")
        return joined, arrays.offsets_of(ids)


def load(definition: str) -> Any:
    """The library's tokenizer, ready to encode. Version 1 must compile it first."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(definition)
    return tokenizer.compile() if is_version_1() else tokenizer


def is_version_1() -> bool:
    import tokenizers

    return hasattr(tokenizers.Tokenizer, "compile")


def _encoder(tokenizer: Any) -> Encode:
    """One text at a time, so that the library starts no threads of its own.

    Text that spells a special token is encoded as the text that it is.
    """
    if is_version_1():
        encode = tokenizer.encode
        plain = {"add_special_tokens": False, "encode_special_tokens": True}
        return lambda text: np.from_dlpack(
            encode(text, padding=None, truncation=None, **plain).ids_dlpack
        )
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return lambda text: np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int64)


def _encode_apart(definition: str, text: str) -> NDArray[Any]:
    """In a process of its own. It is no fork, since this one has threads."""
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
    """The other side of `_encode_apart`."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort would dump gigabytes
    try:
        definition, text = pickle.load(sys.stdin.buffer)
        sys.stdout.buffer.write(_encoder(load(definition))(text).astype(np.uint32).data)
    except MemoryError:
        os.abort()
