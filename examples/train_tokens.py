"""Train a tiny GPT-2 on builds with Hugging Face's Trainer. Run it again, and it carries on.

    rp2 build built --source demo --tokenizer bytes
    python examples/train_tokens.py built run --stop-after 10
    python examples/train_tokens.py built run

For a blend, give PART=WEIGHT for each part. It takes the items in order, so that a step's documents
can be found: see docs/loss-spike.md. It runs unchanged under torchrun. Needs transformers 5 and
accelerate.
"""

import argparse
from pathlib import Path

from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

import rp2_utils

CONTEXT = 64


class StopAfter(TrainerCallback):
    """Stands in for a job's time limit."""

    def __init__(self, step: int | None) -> None:
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", metavar="PART[=WEIGHT]", help="a DEST of rp2 build")
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--max-epochs", type=float, default=1)
    parser.add_argument("--stop-after", type=int)
    args = parser.parse_args(words)

    parts = {part: weight or None for part, _, weight in (one.partition("=") for one in args.parts)}
    tokenizer = rp2_utils.inspect(parts, seq_len=CONTEXT).tokenizer
    if tokenizer is None:
        parser.error("give at least one build, whose manifest says how large the vocabulary is")
    ends = {name: tokenizer[name] for name in ("bos_token_id", "eos_token_id")}
    size = {"n_positions": CONTEXT, "n_embd": 32, "n_layer": 1, "n_head": 2}
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=tokenizer["vocabulary_size"], **size, **ends))
    trainer = Trainer(
        model,
        TrainingArguments(
            args.folder,
            max_steps=args.steps,
            learning_rate=0.01,
            logging_steps=1,
            train_sampling_strategy="sequential",  # a build is shuffled already
        ),
        train_dataset=rp2_utils.TokenDataset(parts, seq_len=CONTEXT, max_epochs=args.max_epochs),
        callbacks=[StopAfter(args.stop_after)],
    )
    trainer.train(resume_from_checkpoint=any(args.folder.glob("checkpoint-*")))


if __name__ == "__main__":
    main()
