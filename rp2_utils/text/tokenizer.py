"""From texts to token ids, with either interface of the `tokenizers` library."""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints

BYTES = "bytes"
Encode = Callable[[str], NDArray[Any]]
# Some tokenizers cache without bound, so one is loaded afresh after this many bytes of text.
_RELOAD_AFTER = 1 << 29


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

    def encode(self, texts: pa.Array) -> tuple[NDArray[Any], Ints]:
        """All ids end to end, and where each text's begin. No special token is added."""
        if self.definition is None:
            data, offsets = arrays.bytes_of(texts)
            return data.astype(self.dtype), offsets
        loaded = self._loaded
        if loaded.text_bytes > _RELOAD_AFTER:
            loaded.encode = None  # frees the old one first
        encode = loaded.encode or self.use(load(self.definition))
        loaded.text_bytes += texts.nbytes
        ids = list(map(encode, texts.to_pylist()))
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
