"""Two gloo ranks under Accelerate and Trainer, which divide the rows by themselves."""

import json
import os
import subprocess

import pytest

from tests.support import plain
from tests.support.running import BIN, free_port

PROGRAM = """
import json, sys, torch, rp2_utils
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

source, out = sys.argv[1:]

def stream(**options):
    return rp2_utils.TrainingStream(source=source, columns="doc_id", **options)

def collate(rows):
    return {"ids": torch.tensor([list(row["doc_id"].encode().ljust(40)) for row in rows])}

def names(ids):
    return [bytes(row).decode().strip() for row in ids.tolist()]

class Model(torch.nn.Linear):
    def forward(self, ids):
        seen[case] += names(ids)
        return {"loss": self.weight.sum()}

if __name__ == "__main__":
    seen = {}
    for dispatch in (True, False):
        seen[case := f"Trainer {dispatch}"] = []
        arguments = TrainingArguments(
            out, max_steps=int(open(f"{out}/steps").read()), per_device_train_batch_size=2,
            use_cpu=True, remove_unused_columns=False, save_strategy="no", disable_tqdm=True,
            accelerator_config={"dispatch_batches": dispatch},
        )
        Trainer(Model(1, 1), arguments, collate, stream()).train()
        config = DataLoaderConfiguration(dispatch_batches=dispatch)
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        for workers, context in ((0, None), (2, "fork"), *[(1, "spawn")] * dispatch):
            how = {"num_workers": workers, "multiprocessing_context": context}
            loader = accelerator.prepare(DataLoader(stream(), 1, collate_fn=collate, **how))
            seen[f"prepare {dispatch} {context}"] = [n for b in loader for n in names(b["ids"])]
    seen["not prepared"] = [row["doc_id"] for row in stream()]
    ranked = stream(rank=accelerator.process_index, world_size=2)
    try:
        next(iter(accelerator.prepare(DataLoader(ranked, collate_fn=collate))))
    except rp2_utils.UsageError as error:
        seen["error"] = str(error)
    json.dump(seen, open(f"{out}/{accelerator.process_index}.json", "w"))
    accelerator.end_training()
"""


def rows_seen(source, folder, count):
    """For each way of training, the ids that each rank saw."""
    (folder / "program.py").write_text(PROGRAM)
    (folder / "steps").write_text(str(-(-count // 4)))
    words = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    words += [f"--master-port={free_port()}", folder / "program.py", source, folder]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {case: (ranks[0][case], ranks[1][case]) for case in ranks[0]}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_two_ranks_see_every_row_however_the_loader_is_prepared(corpus, tmp_path):
    expected = plain.ids(plain.rows(corpus))
    seen = rows_seen(corpus, tmp_path, len(expected))
    assert all("Leave rank and world_size out" in text for text in seen.pop("error", [""]))
    assert len(seen) == 8
    for case, (first, second) in seen.items():
        assert set(first + second) == set(expected), case
        # Accelerate fills the last batch with rows that it has already given.
        assert len(first + second) < len(expected) + 4, case
