"""`TokenDataset.then`: stages against a plain reading of each part, and under real loaders."""

import json
import pickle
import random
import shutil
import sys
from collections import Counter, defaultdict

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import rp2_utils
from rp2_utils import TokenDataset, UsageError
from tests.support import corpora
from tests.support.isolation import ROOT
from tests.support.running import python
from tools import made_up
from tools.fetch_models import GPT2, folder_of

LENGTH = 16
EXAMPLE = f"import runpy; main = runpy.run_path({str(ROOT / 'examples/train_tokens.py')!r})['main']"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Builds of en and de, and `other`, which is another tool's three files."""
    rng, root = random.Random(0), tmp_path_factory.mktemp("parts")
    texts = {
        f"2023-06/0000/{name}_head": [corpora.text(rng, rng.randint(1, 12)) for _ in range(size)]
        for name, size in {"en": 200, "de": 100, "it": 100}.items()
    }
    made_up.write_corpus(root / "in", texts)
    for name in ("en", "de", "it"):
        options = {"languages": name, "validation": 0.1, "file_size": "4kB"}
        rp2_utils.build(root / name, source=root / "in", tokenizer="bytes", **options)
    shutil.copytree(root / "it/train", root / "other")
    return root


def tokens_of(dataset):
    return [tuple(item["input_ids"].tolist()) for item in dataset]


def by_part(dataset):
    found = defaultdict(list)
    for number, tokens in enumerate(tokens_of(dataset)):
        found[dataset.documents(number)[0]["part"]].append(tokens)
    return found


def staged(made, stages, **options):
    """`stages` are pairs of weights by name, and a number of items."""
    dataset = None
    for weights, items in stages:
        parts, size = {made / name: one for name, one in weights.items()}, items * LENGTH
        if dataset is None:
            dataset = TokenDataset(parts, LENGTH, tokens=size, **options)
        else:
            dataset = dataset.then(parts, tokens=size)
    return dataset


MIXES = st.dictionaries(st.sampled_from(["en", "de", "other"]), st.integers(1, 5), min_size=1)


@settings(max_examples=10)
@example([({"other": 1}, 40), ({"other": 1}, 40), ({"other": 3, "de": 1}, 400)])
@given(st.lists(st.tuples(MIXES, st.integers(1, 60)), min_size=2, max_size=4))
def test_each_part_goes_on_where_it_stopped(made, stages):
    run, shorter = staged(made, stages, max_epochs=9), staged(made, stages[:-1], max_epochs=9)
    assert len(run) == sum(items for _, items in stages)
    assert tokens_of(run)[: len(shorter)] == tokens_of(shorter)
    for part, found in by_part(run).items():
        own = tokens_of(TokenDataset(part, LENGTH))
        for start in range(0, len(found), len(own)):
            assert not Counter(found[start : start + len(own)]) - Counter(own)
        if not part.endswith("other"):
            assert found == tokens_of(TokenDataset(part, LENGTH, max_epochs=9))[: len(found)]
    weights, items = stages[-1]
    last = Counter(run.documents(n)[0]["part"] for n in range(len(shorter), len(run)))
    for name, weight in weights.items():
        assert abs(last[str(made / name)] - items * weight / sum(weights.values())) < 2


@pytest.mark.parametrize("name", ["de", "other"])
def test_a_last_stage_of_no_given_size_has_exactly_what_is_left(made, name):
    run = staged(made, [({name: 1}, 30), ({name: 1, "en": 1}, 50)]).then(made / name)
    whole = tokens_of(TokenDataset(made / name, LENGTH))
    assert sorted(by_part(pickle.loads(pickle.dumps(run)))[str(made / name)]) == sorted(whole)


def test_a_stage_that_cannot_follow_is_refused_with_the_cause(made, tmp_path):
    en, de, size = made / "en", made / "de", len(TokenDataset(made / "de", LENGTH))
    rp2_utils.build(tmp_path / "gpt2", source="demo", tokenizer=folder_of(GPT2))
    shutil.copytree(tmp_path / "gpt2/train", tmp_path / "gpt2-files")
    (tmp_path / "link").symlink_to(de)
    main = TokenDataset(de, LENGTH, tokens=(size - 1) * LENGTH)
    for earlier, parts, options, message in [
        (main, tmp_path / "gpt2", {}, "different tokenizers"),
        (main, tmp_path / "gpt2-files", {}, "has the id .* has only 257"),
        (main, de, {"tokens": (size + 1) * LENGTH}, "2 epochs of .*de, with those of the earlier"),
        (main, de, {"tokens": 2 * LENGTH}, f"at most {LENGTH} tokens"),
        (main.then(de), {en: 9, de: 1}, {}, "earlier stages take 1 epochs of .*de"),
        (main, de, {"max_epochs": 0.5}, "counts over all stages, is 0.5"),
        (main, tmp_path / "link", {}, "hold the same tokens. Give them under one path"),
        (main, [en, tmp_path / "link", de], {}, "hold the same tokens"),
        (main, [de, f"{de}/"], {}, "hold the same tokens"),
        (main.then(made / "it"), made / "other", {}, "hold the same tokens"),
        (main, en, {"token": 5}, "Did you mean 'tokens'"),
        (main, en, {"tokens": 5}, "no item of 16 tokens"),
        (TokenDataset(de, LENGTH, "validation"), en, {}, "has no stages"),
    ]:
        with pytest.raises(UsageError, match=message):
            earlier.then(parts, **options)
    assert len(main.then(de, max_epochs=2).then(en, tokens=LENGTH).then(f"{made}/it/")) > 2 * size
    assert len(TokenDataset(de, LENGTH, tokens=LENGTH, max_epochs=3).then(de)) == 3 * size


@pytest.fixture
def run(made):
    return staged(made, [({"en": 3, "de": 1}, 101), ({"de": 1}, 30), ({"en": 1}, 12)])


@pytest.mark.parametrize("batch", [1, 2, 8])
def test_a_loader_that_mixes_the_stages_is_refused(run, batch):
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    for seed in range(10):
        shuffled = {"shuffle": True, "generator": torch.Generator().manual_seed(seed)}
        for how in (shuffled, {"sampler": DistributedSampler(run, 2, 1, seed=seed)}):
            with pytest.raises(UsageError, match='train_sampling_strategy="sequential"'):
                for number, _ in enumerate(DataLoader(run, batch, **how)):
                    assert number * batch < 32
    for how in ({"sampler": range(len(run))[::-1]}, {"shuffle": True, "num_workers": 1}):
        with pytest.raises(UsageError, match="Stages must be read in order"):
            list(DataLoader(run, batch, **how))
    assert len([run[n] for n in random.Random(0).sample(range(len(run)), 50)]) == 50


@pytest.mark.parametrize("batch", [1, 2, 7])
@pytest.mark.parametrize("ranks", [1, 4, 7])
def test_loaders_that_read_in_order_may_pad_resume_and_start_again(run, batch, ranks):
    from accelerate.data_loader import BatchSamplerShard
    from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

    whole, items = BatchSampler(range(len(run)), batch, drop_last=False), tokens_of(run)
    for rank in range(ranks):
        sampler = DistributedSampler(run, ranks, rank, shuffle=False)
        for batches in (BatchSamplerShard(whole, ranks, rank), BatchSampler(sampler, batch, False)):
            every = list(batches)
            for read in (every[1:], every[-1:], every * 3):
                loader = DataLoader(run, batch_sampler=read, collate_fn=tokens_of)
                assert list(loader) == [[items[n] for n in numbers] for numbers in read]


def test_a_wrapper_is_not_passed_over_and_does_not_hide_the_loader(run):
    from torch.utils.data import ConcatDataset, DataLoader

    class FirstTokens:
        def __len__(self):
            return len(run)

        def __getitem__(self, index):
            return run[index]["input_ids"][0]

        def __getattr__(self, name):
            return getattr(run, name)

    assert next(iter(DataLoader(FirstTokens(), 3))).tolist() == [
        one[0] for one in tokens_of(run)[:3]
    ]
    for dataset, batch in ((FirstTokens(), 4), (ConcatDataset([run]), 4), (run, None)):
        with pytest.raises(UsageError, match=r"item \d+, of stage [23], and then for item"):
            list(DataLoader(dataset, batch, shuffle=True))


def test_a_later_list_of_parts_takes_what_is_left_of_each(made):
    parts = [made / "en", made / "de"]
    run = staged(made, [({"de": 1}, len(TokenDataset(made / "de", LENGTH)) - 5)]).then(parts)
    assert sorted(tokens_of(run)) == sorted(tokens_of(TokenDataset(parts, LENGTH)))


def test_items_may_be_shuffled_within_their_stage_and_in_a_blend_of_one(made, run):
    from torch.utils.data import DataLoader

    rng = random.Random(0)
    order = [*rng.sample(range(101), 101), *rng.sample(range(101, 131), 30)]
    loader = DataLoader(pickle.loads(pickle.dumps(run)), 4, sampler=order)
    assert len([*loader, *loader]) == 66
    assert len(list(DataLoader(staged(made, [({"en": 1}, 40)]), 4, shuffle=True))) == 10


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_trainer_resumes_with_a_second_stage_and_sees_each_item_once(made, tmp_path, ranks):
    (tmp_path / "run.py").write_text(f"""import json, os, sys, torch
{EXAMPLE}

def note(module, args, given, output):
    if type(module).__name__ == "GPT2LMHeadModel":
        with open(f"seen-{{os.environ.get('RANK', 0)}}", "a") as file:
            print(json.dumps(given["labels"].tolist()), file=file)

torch.nn.modules.module.register_module_forward_hook(note, with_kwargs=True)
main(sys.argv[1:])""")
    how = "import subprocess, sys; sys.exit(subprocess.run(sys.argv[1:]).returncode)"
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    words = [sys.executable, *(launch if ranks > 1 else []), "run.py"]
    words += [f"{made}/en=3", f"{made}/other=1", "out", "--steps=5"]
    python(how, *words, "--stop-after=2", cwd=tmp_path)
    python(how, *words, "--after=3", "--then", f"{made}/en=1", f"{made}/de=1", cwd=tmp_path)
    seen = [(tmp_path / f"seen-{rank}").read_text().splitlines() for rank in range(ranks)]
    seen = [
        tuple(row) for step in zip(*seen, strict=True) for one in step for row in json.loads(one)
    ]
    main = TokenDataset({made / "en": 3, made / "other": 1}, 64, tokens=24 * ranks * 64)
    expected = main.then({made / "en": 1, made / "de": 1}, tokens=16 * ranks * 64)
    assert seen == tokens_of(expected) and len(set(seen)) == 40 * ranks


@pytest.mark.slow
def test_trainers_default_shuffling_is_refused(run, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=257, n_embd=8, n_layer=1, n_head=1))
    with pytest.raises(UsageError, match='train_sampling_strategy="sequential"'):
        Trainer(model, TrainingArguments(tmp_path, max_steps=1), train_dataset=run).train()


@pytest.mark.slow
def test_the_examples_model_gives_each_document_the_logits_that_it_has_alone(made, tmp_path):
    import runpy

    import torch

    program = runpy.run_path(str(ROOT / "examples/train_tokens.py"))
    trainer = program["main"]([str(made / "en"), str(tmp_path), "--steps=2"])
    model, batch = trainer.model.eval(), next(iter(trainer.get_train_dataloader()))
    apart, together = model(**batch).logits, model(**batch, use_cache=True).logits
    later = 0
    for number, ids in enumerate(batch["input_ids"]):
        for one in trainer.train_dataset.documents(number):
            span = slice(one["start"], one["stop"])
            alone = model(ids[None, span]).logits[0]
            assert torch.allclose(apart[number, span], alone, atol=1e-5)
            if one["start"]:
                later += 1
                assert not torch.allclose(together[number, span], alone, atol=1e-5)
    assert later > 3
    for part, more, status in (
        ("en", ["--after=1", "--then", f"{made}/de"], 2),  # step 2 was trained on the first mix
        ("de", [], 2),
        ("en/", ["--steps=2"], 0),
    ):
        with pytest.raises(SystemExit, match=str(status)):
            program["main"]([f"{made}/{part}", str(tmp_path), *more])
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
