"""Work on the text itself: tokenizers, and the compiled kernels of the `text` extra."""
