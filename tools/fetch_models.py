"""Fetch the tokenizers and the small model that the tests use: python -m tools.fetch_models

They go to a cache of their own, so that the tests can then run with no network.
"""

from pathlib import Path

CACHE = Path(__file__).parents[1] / ".hub_cache"
GPT2, XLM_R = "openai-community/gpt2", "FacebookAI/xlm-roberta-base"
T5 = "google-t5/t5-small"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLASSIFIER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "config.json")
_FILES = {
    GPT2: _TOKENIZER_FILES,
    XLM_R: _TOKENIZER_FILES,
    T5: _TOKENIZER_FILES,
    CHAT: _TOKENIZER_FILES,
    CLASSIFIER: (*_TOKENIZER_FILES, "model.safetensors"),
}


def folder_of(name: str) -> Path:
    """Where a fetched model's files are."""
    return next((CACHE / f"models--{name.replace('/', '--')}/snapshots").iterdir())


if __name__ == "__main__":
    from huggingface_hub import hf_hub_download

    for model, files in _FILES.items():
        for file in files:
            hf_hub_download(model, file, cache_dir=CACHE)
