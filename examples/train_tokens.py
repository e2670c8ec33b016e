"""Train a tiny GPT-2 on builds with Hugging Face's Trainer. Run it again, and it carries on.

    rp2 build built --source demo --tokenizer bytes
    python examples/train_tokens.py built run --stop-after 10
    python examples/train_tokens.py built run

For a blend, give PART=WEIGHT for each part. To change the mix after step 10, even of a run that is
under way, add `--after 10 --then PART=WEIGHT ...`. It takes the items in order, so that a step's
documents can be found: see docs/loss-spike.md. It runs unchanged under torchrun. Needs transformers
5 and accelerate.
"""

import argparse
import json
from pathlib import Path

import torch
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


def weighted(words: list[str]) -> dict[str, str | None]:
    return {part: weight or None for part, _, weight in (one.partition("=") for one in words)}


def main(words: list[str] | None = None) -> Trainer:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", metavar="PART[=WEIGHT]", help="a DEST of rp2 build")
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--max-epochs", type=float, default=1)
    parser.add_argument("--stop-after", type=int)
    parser.add_argument("--after", type=int, metavar="STEP", help="the last step of the first mix")
    parser.add_argument("--then", nargs="+", metavar="PART[=WEIGHT]", help="the second mix")
    args = parser.parse_args(words)
    if bool(args.after) != bool(args.then):
        parser.error("--after and --then go together")

    training = TrainingArguments(
        args.folder,
        max_steps=args.steps,
        learning_rate=0.01,
        logging_steps=1,
        train_sampling_strategy="sequential",  # a build is shuffled already
        use_cpu=not torch.accelerator.is_available(),  # or CPU ranks would each train alone
    )
    batch = training.train_batch_size * training.world_size * training.gradient_accumulation_steps
    dataset = rp2_utils.TokenDataset(
        weighted(args.parts),
        seq_len=CONTEXT,
        reset_positions=True,
        tokens=args.after * batch * CONTEXT if args.then else None,
        max_epochs=args.max_epochs,
    )
    if args.then:
        dataset = dataset.then(weighted(args.then))

    # The steps that were trained already must keep their mix.
    done = max(
        (int(path.name.partition("-")[2]) for path in args.folder.glob("checkpoint-*")), default=0
    )
    noted = args.folder / "parts.json"
    parts = {str(Path(part)): weight for part, weight in weighted(args.parts).items()}
    mix = {"parts": parts, "after": args.after, "then": args.then}
    earlier = json.loads(noted.read_text()) if done and noted.exists() else mix
    if list(earlier["parts"].items()) != list(parts.items()):
        parser.error(f"give the parts and weights in {noted}, or another folder")
    if mix != earlier and any(step and step < done for step in (args.after, earlier["after"])):
        parser.error(
            f"{done} steps are trained, so the mix can change only after step {done} or later"
        )
    if done >= args.steps:  # Trainer would take one more
        parser.exit(message=f"{done} steps are trained already. For more, raise --steps.\n")
    args.folder.mkdir(parents=True, exist_ok=True)
    noted.write_text(json.dumps(mix))

    tokenizer = rp2_utils.inspect(weighted(args.parts), seq_len=CONTEXT).tokenizer
    if tokenizer is None:
        parser.error("give at least one build, whose manifest says how large the vocabulary is")
    ends = {name: tokenizer[name] for name in ("bos_token_id", "eos_token_id")}
    size = {"n_positions": CONTEXT, "n_embd": 32, "n_layer": 1, "n_head": 2}
    # With a cache, the documents of an item would attend to each other despite their position_ids.
    config = GPT2Config(vocab_size=tokenizer["vocabulary_size"], use_cache=False, **size, **ends)
    set_seed(0)
    trainer = Trainer(
        GPT2LMHeadModel(config),
        training,
        train_dataset=dataset,
        callbacks=[StopAfter(args.stop_after)],
    )
    trainer.train(resume_from_checkpoint=done > 0)
    return trainer


if __name__ == "__main__":
    main()
