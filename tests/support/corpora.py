"""Small made-up mirrors."""

import random

from rp2_utils.corpus.shard import Shard
from tools import made_up

NO_DUPLICATES = "2023-06/0171/it_head"  # these three are in the index of missing files
NO_SIGNALS = "2018-05/0561/es_head"
NO_DOCUMENTS = "2017-04/4965/it_middle"
TAIL = "2023-06/0000/en_tail"
PLAIN = "2023-06/0000/en_head"
SHARD = Shard.named(PLAIN)
ONLY_PLAIN = {"snapshots": "2023-06", "languages": "en", "partition": "head", "shards": [0]}
AWKWARD = [
    'Nul \x00, separators \u2028\x85\x0b, "quotes", back\\slash \\n, tab\t, é € 😀.\r\nEnd.',
    '{"quality_signals":{"rps_doc_word_count":[[0,1,9.0]]},"raw_content":"x"}',
    "",
]


def text(rng, words=None):
    def word():
        return "".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8)))

    count = words or rng.choice([8, 60, 90, 150])
    ends = [" "] * 8 + [". ", ".\n", "\n"]
    return "".join(word() + rng.choice(ends) for _ in range(count)).strip() + "."


def standard(root):
    """Ten shards with exact and near copies, awkward texts, a tail shard and listed gaps."""
    rng = random.Random(1)
    newest = [f"2023-14/0000/{name}" for name in ("en_head", "es_head", "it_middle")]
    older = [PLAIN, "2023-06/0000/en_middle", "2023-06/0000/de_head", "2023-06/0171/it_middle"]
    texts = {tag: [text(rng) for _ in range(20)] for tag in newest}
    pool = [one for found in texts.values() for one in found]
    for tag in (*older, NO_SIGNALS, TAIL):
        near = [one + " " + text(rng, rng.choice([1, 5, 15])) for one in rng.sample(pool, 5)]
        texts[tag] = [*(text(rng) for _ in range(10)), *rng.sample(pool, 5), *near]
        rng.shuffle(texts[tag])
    texts[PLAIN] += AWKWARD
    texts[NO_DUPLICATES] = [text(rng) for _ in range(7)]
    made_up.write_corpus(root, texts)
    (root / Shard.named(NO_DUPLICATES).path("duplicates")).unlink()
    (root / Shard.named(NO_SIGNALS).path("quality_signals")).unlink()
    return root


def numbered(root, sizes, languages=("en",)):
    """Shards 0, 1, ... of each language, with these numbers of very short rows."""
    texts = {
        f"2023-06/{number:04d}/{language}_head": [f"{language} {number} {n}" for n in range(size)]
        for language in languages
        for number, size in enumerate(sizes)
    }
    made_up.write_corpus(root, texts)
    return root


def one_shard(root, count=6, words=60):
    """Writes the shard PLAIN, and returns its documents and signals for a test to rewrite."""
    rng = random.Random(2)
    texts = [text(rng, words) for _ in range(count)]
    made_up.write_corpus(root, {PLAIN: texts})
    documents = [made_up.document(SHARD, *pair) for pair in enumerate(texts)]
    return documents, [made_up.signals(SHARD, *pair) for pair in enumerate(documents)]
