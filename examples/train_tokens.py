"""Train a tiny GPT-2 on a build with Hugging Face's Trainer. Run it again, and it carries on.

    rp2 build built --source demo --tokenizer bytes
    python examples/train_tokens.py built run --stop-after 10
    python examples/train_tokens.py built run

It runs unchanged under torchrun. Needs transformers and accelerate.
"""

import argparse
import json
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
    parser.add_argument("build", type=Path, help="the DEST of rp2 build")
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--stop-after", type=int)
    args = parser.parse_args(words)

    tokenizer = json.loads((args.build / "manifest.json").read_text())["tokenizer"]
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer["eos_token_id"])
    size = {"n_positions": CONTEXT, "n_embd": 32, "n_layer": 1, "n_head": 2}
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=tokenizer["vocabulary_size"], **size, **ends))
    trainer = Trainer(
        model,
        TrainingArguments(args.folder, max_steps=args.steps, learning_rate=0.01, logging_steps=1),
        train_dataset=rp2_utils.TokenDataset(args.build, seq_len=CONTEXT),
        callbacks=[StopAfter(args.stop_after)],
    )
    trainer.train(resume_from_checkpoint=any(args.folder.glob("checkpoint-*")))


if __name__ == "__main__":
    main()
