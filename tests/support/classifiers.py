"""Classifiers that the fastText library trains, and its own scores, which are the oracle."""

import os
import subprocess
import sys
from functools import cache

_TRAIN = """
import ast, sys, fasttext
how = ast.literal_eval(sys.argv[2])
train = fasttext.train_unsupervised if "model" in how else fasttext.train_supervised
train(sys.argv[1] + ".txt", verbose=0, **how).save_model(sys.argv[1])
"""


def one_line(text):
    return " ".join(text.strip().splitlines())


def train(path, labelled, **how):
    """`labelled` has pairs of a label and a text."""
    lines = (f"__label__{label} {one_line(text)}\n" for label, text in labelled)
    path.with_name(f"{path.name}.txt").write_text("".join(lines))
    how = {"dim": 8, "epoch": 5, "lr": 0.5, "bucket": 5003, "thread": 1} | how
    # With one thread the library leaves most first weights unset. This has glibc zero them.
    env = os.environ | {"MALLOC_PERTURB_": "255"}
    subprocess.run(
        [sys.executable, "-c", _TRAIN, path, repr(how)], env=env, check=True, timeout=900
    )
    return path


@cache
def loaded(path):
    import fasttext

    return fasttext.load_model(str(path))


def library_score(path, label, text):
    # The library's Python `predict` fails with numpy 2, so this is the call that it makes.
    found = loaded(path).f.predict(f"{one_line(text)}\n", -1, -1.0, "strict")
    return {name: probability for probability, name in found}.get(f"__label__{label}")
