"""The fast loops over text: tokenizers, and the numba code of the `text` extra."""
