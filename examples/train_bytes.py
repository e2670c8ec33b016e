"""Train a tiny byte-level model on the stream. Kill it, run it again, and it carries on.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_bytes.py run --source demo

The second run may have another number of ranks or workers. Needs torch and torchdata.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

import rp2_utils

CONTEXT = 128


def collate(rows: list[dict]) -> tuple[list[str], torch.Tensor]:
    texts = (row["raw_content"].encode()[:CONTEXT].ljust(CONTEXT) for row in rows)
    return [row["doc_id"] for row in rows], torch.tensor([list(text) for text in texts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoint and each rank's log")
    parser.add_argument("--source", default="demo")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    checkpoint = args.folder / "checkpoint.pt"

    dist.init_process_group("gloo")
    rank, layout = dist.get_rank(), [dist.get_world_size(), args.workers]
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(256, 32), torch.nn.Linear(32, 256))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    # epochs=None: no rank runs dry while the others wait for it in a collective.
    stream = rp2_utils.TrainingStream(
        source=args.source, dedupe=True, columns="doc_id,raw_content", seed=1, epochs=None
    )
    loader = StatefulDataLoader(stream, batch_size=4, num_workers=args.workers, collate_fn=collate)
    done = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]
        if saved["layout"] == layout:
            loader.load_state_dict(saved["loaders"][rank])
        else:
            stream.load_state_dict(saved["loaders"])

    parallel = torch.nn.parallel.DistributedDataParallel(model)
    with (args.folder / f"rank{rank}.jsonl").open("a", buffering=1) as log:
        for step, (ids, tokens) in zip(range(done + 1, args.steps + 1), loader, strict=False):
            logits = parallel(tokens[:, :-1])
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(json.dumps({"step": step, "loss": loss.item(), "ids": ids}), file=log)

            if step % 10 == 0:
                loaders = [None] * dist.get_world_size()
                dist.all_gather_object(loaders, loader.state_dict())
                if rank == 0:
                    saved = {"step": step, "layout": layout, "loaders": loaders}
                    saved |= {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                    torch.save(saved, checkpoint.with_suffix(".tmp"))
                    checkpoint.with_suffix(".tmp").replace(checkpoint)
                    print(f"step {step}: loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
