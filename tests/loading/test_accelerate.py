"""Two gloo ranks: alone, and under Accelerate and Trainer, which divide the rows by themselves."""

import json
import os
import re
import subprocess

import pytest

from tests.support import plain
from tests.support.isolation import ROOT
from tests.support.running import BIN, free_port

pytestmark = pytest.mark.slow

PROGRAM = """
import itertools, json, logging.handlers, sys, torch, rp2_utils
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import prepare_data_loader
from gathering import GatheringLoader
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import Trainer, TrainingArguments

source, out = sys.argv[1:]

def stream(**options):
    return rp2_utils.TrainingStream(source=source, columns="doc_id", **options)

def collate(rows):
    return {"ids": torch.tensor([list(row["doc_id"].encode().ljust(40)) for row in rows])}

def names(ids):
    return [bytes(row).decode().strip() for row in ids.tolist()]

def read(loader, batches=None):
    return [name for batch in itertools.islice(loader, batches) for name in names(batch["ids"])]

def warnings_of(action):
    logging.getLogger("rp2_utils").addHandler(handler := logging.handlers.BufferingHandler(99))
    action()
    return [record.getMessage() for record in handler.buffer]

def model_parallel(kind, workers=0, **options):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=(kind,))
    loader = DataLoader(stream(**options), collate_fn=collate, num_workers=workers)
    return read(prepare_data_loader(loader, dispatch_batches=False, torch_device_mesh=mesh))

def stateful(dispatch, workers=0, rows=None):
    config = DataLoaderConfiguration(dispatch_batches=dispatch, use_stateful_dataloader=True)
    loader = DataLoader(rows or stream(), collate_fn=collate, num_workers=workers)
    return Accelerator(cpu=True, dataloader_config=config).prepare(loader)

def resumed(make_loader, from_first_rank=False):
    before = read(loader := make_loader(), 5)
    states = [loader.state_dict()]
    if from_first_rank:
        torch.distributed.broadcast_object_list(states)
    (loader := make_loader()).load_state_dict(states[0])
    return before + read(loader)

def refusal(action):
    try:
        action()
    except rp2_utils.UsageError as error:
        return str(error)

def resumed_in_second_pass(workers):
    loader = stateful(False, workers)
    first, end_of_first, second = read(loader), loader.state_dict(), []
    for batch in loader:
        second += names(batch["ids"])
        if len(second) == 5:
            middle = loader.state_dict()
    found = {"undisturbed": [first, second, read(loader)]}
    for name, state in (("middle", middle), ("end", end_of_first)):
        (loader := stateful(False, workers)).load_state_dict(state)
        found[name] = [read(loader), read(loader)]
    (loader := stateful(False, workers, stream(seed=1))).load_state_dict(middle)
    return found | {"other seed": refusal(lambda: read(loader))}

def resumed_after_a_state_in_the_stream():
    next(iter(alone := stream(rank=0, world_size=1)))
    (rows := stream()).load_state_dict(alone.state_dict())
    read(loader := stateful(False, rows=rows), 5)
    (again := stateful(False)).load_state_dict(loader.state_dict())
    return refusal(lambda: read(again))

def unprepared(rank):
    def through(context):
        return read(DataLoader(stream(), 1, collate_fn=collate, num_workers=1,
                               multiprocessing_context=context))

    steps = 0
    for _ in itertools.islice(stream(epochs=None), 500):
        torch.distributed.all_reduce(step := torch.ones(1))
        steps += step.item() / 2
    actions = [
        lambda: iter(stream()), lambda: iter(stream(rank=rank, world_size=2)),
        lambda: through("fork"), lambda: through("spawn"),
    ]
    return {
        "refusals": [refusal(action) for action in actions],
        "undivided": len(list(stream(rank=0, world_size=1))),
        "steps": steps,
    }

def dispatching(rank):
    found = [refusal(lambda: stateful(True, workers)) for workers in (0, 1)]
    rows = rp2_utils.load_dataset(source=source, columns="doc_id", streaming=True, split="train")
    for one in (rows, rows.shuffle(seed=0)):
        loader = stateful(True, rows=one)
        if rank == 0:  # only it reads, and it fails before the first collective
            found.append(refusal(lambda: read(loader)))
    return found

def uneven():
    rows = rp2_utils.load_dataset(source=source, columns="doc_id", streaming=True, split="train")
    loader = prepare_data_loader(DataLoader(rows, collate_fn=collate), dispatch_batches=False)
    return [warnings_of(lambda: read(loader, batches)) for batches in (2, None)]

def trained(name, rows, steps, resume=None, size=16, **how):
    seen[case] = []
    arguments = TrainingArguments(
        f"{out}/{name}", max_steps=steps, per_device_train_batch_size=size, use_cpu=True,
        remove_unused_columns=False, save_steps=2, disable_tqdm=True, **how,
    )
    Trainer(Model(1, 1), arguments, collate, rows).train(resume and f"{out}/{resume}")
    return seen.pop(case)

def trained_in_passes(dispatch):
    how = {"accelerator_config": {"dispatch_batches": dispatch}}
    name = f"passes-{dispatch}"
    found = {
        "whole": trained(name, stream(), 12, **how),
        "resumed": trained("again", stream(), 12, f"{name}/checkpoint-2", **how),
    }
    if not dispatch:  # or else only the first rank would stop
        late = f"{name}/checkpoint-10"
        found["late"] = refusal(lambda: trained("again", stream(), 12, late, **how))
        (rows := stream()).set_epoch(9)
        found["cured"] = trained("again", rows, 12, late, ignore_data_skip=True, **how)
    return found

def other_checks(rank):
    found = {
        "tp": model_parallel("tp"),
        "cp": model_parallel("cp", workers=1),
        "tp warnings": warnings_of(lambda: model_parallel("tp")),
        "own ranks": model_parallel("tp", rank=rank, world_size=2),
        "undisturbed": [read(stateful(False, workers)) for workers in (0, 2)],
        "resumed": [resumed(lambda: stateful(False, workers)) for workers in (0, 2)],
        "second pass": [resumed_in_second_pass(workers) for workers in (0, 2)],
        "other start": resumed_after_a_state_in_the_stream(),
        "unprepared": unprepared(rank),
        "uneven": uneven(),
        "dispatching": dispatching(rank),
        "Trainer's passes": [trained_in_passes(dispatch) for dispatch in (True, False)],
        "Trainer": trained("whole", endless := stream(epochs=None), 24, size=64),
        "Trainer resumed": trained("resumed", endless, 24, "whole/checkpoint-20", size=64),
        "not dispatching": warnings_of(lambda: read(stateful(False))),
        "gathered": resumed(
            lambda: GatheringLoader(stream(epochs=1), collate_fn=collate, num_workers=2), True
        ),
    }
    try:
        found["not gathered"] = resumed(
            lambda: StatefulDataLoader(stream(epochs=1), collate_fn=collate), True
        )
    except rp2_utils.UsageError as error:
        found["not gathered"] = str(error)
    return found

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
    seen["not prepared"] = [row["doc_id"] for row in stream(epochs=1)]
    ranked = stream(rank=accelerator.process_index, world_size=2)
    try:
        next(iter(accelerator.prepare(DataLoader(ranked, collate_fn=collate))))
    except rp2_utils.UsageError as error:
        seen["error"] = str(error)
    case = "latest"
    seen["other"] = other_checks(accelerator.process_index)
    json.dump(seen, open(f"{out}/{accelerator.process_index}.json", "w"))
    accelerator.end_training()
"""


@pytest.fixture(scope="module")
def expected(corpus):
    return plain.ids(plain.rows(corpus))


@pytest.fixture(scope="module")
def launched(corpus, expected, tmp_path_factory):
    """For each way of training, the ids that each rank saw. A launch is slow, so there is one."""
    folder, manual = tmp_path_factory.mktemp("ranks"), (ROOT / "docs/streaming.md").read_text()
    (folder / "gathering.py").write_text(re.search(r"# gathering.py\n(.*?)```", manual, re.S)[1])
    (folder / "program.py").write_text(PROGRAM)
    (folder / "steps").write_text(str(-(-len(expected) // 4)))
    words = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    words += [f"--master-port={free_port()}", folder / "program.py", corpus, folder]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {case: (ranks[0][case], ranks[1][case]) for case in ranks[0]}


def test_two_ranks_see_every_row_however_the_loader_is_prepared(launched, expected):
    seen = {case: ranks for case, ranks in launched.items() if case != "other"}
    assert all("Leave rank and world_size out" in text for text in seen.pop("error", [""]))
    assert len(seen) == 8
    for case, (first, second) in seen.items():
        assert set(first + second) == set(expected), case
        # Accelerate fills the last batch with rows that it has already given.
        assert len(first + second) < len(expected) + 4, case


def test_ranks_that_share_a_model_get_the_same_rows(launched, expected):
    first, second = launched["other"]
    for kind in ("tp", "cp"):
        assert first[kind] == second[kind]
        assert sorted(first[kind]) == sorted(expected)
    assert ["the same rows" in text for text in first["tp warnings"]] == [True]
    assert sorted(first["own ranks"] + second["own ranks"]) == sorted(expected)


def test_a_stateful_loader_resumes_exactly(launched):
    for rank in launched["other"]:
        assert rank["resumed"] == rank["undisturbed"]
        assert rank["not dispatching"] == []


def test_a_stateful_loader_resumes_in_its_epoch_and_goes_on_to_the_next(launched):
    for rank in launched["other"]:
        for found in rank["second pass"]:
            first, second, third = found["undisturbed"]
            assert first != second != third != first
            assert found["middle"] == [second[5:], third]
            assert found["end"] == [second, third]
            assert "differs in seed" in found["other seed"]
        assert "from another start" in rank["other start"]


def test_a_stateful_loader_that_dispatches_is_refused(launched):
    first, second = (rank["dispatching"] for rank in launched["other"])
    assert ["dispatch_batches=False" in str(text) for text in first + second] == [True] * 6


def test_a_rank_whose_shards_of_a_datasets_stream_run_out_says_so(launched):
    for rank in launched["other"]:
        part, whole = (["collective hangs" in text for text in said] for said in rank["uneven"])
        assert (any(part), any(whole)) == (False, True)


def test_ranks_that_divide_the_rows_must_choose_their_epochs(launched, expected):
    for rank in launched["other"]:
        found = rank["unprepared"]
        for text in found["refusals"]:
            assert re.search("training, pass epochs=None.*no collectives, pass epochs=1", str(text))
        assert (found["undivided"], found["steps"]) == (len(expected), 500)


def test_trainer_shuffles_each_pass_anew_and_resumes_exactly_or_is_refused(launched):
    for rank in launched["other"]:
        for found in rank["Trainer's passes"]:
            whole = found["whole"]
            assert len(set(whole)) < len(whole)
            assert whole[:8] not in (whole[at : at + 8] for at in range(1, len(whole)))
            assert found["resumed"] == whole[2 * 16 :]
        assert "ignore_data_skip=True" in found["late"]
        assert len(found["cured"]) == 2 * 16 and found["cured"][:8] != whole[:8]
        assert rank["Trainer resumed"] == rank["Trainer"][20 * 64 :] != []
