"""Token files that datatrove writes."""


def tokenised(folder, kind, texts, tokenizer, eos_token="<|endoftext|>", ranks=1):
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer, MegatronDocumentTokenizer

    writer = MegatronDocumentTokenizer if kind == "megatron" else DocumentTokenizer
    how = {} if kind == "megatron" else {"shuffle_documents": False}
    for rank in range(ranks):
        step = writer(
            str(folder), tokenizer_name_or_path=str(tokenizer), eos_token=eos_token, **how
        )
        step.run((Document(text, str(n)) for n, text in enumerate(texts[rank::ranks])), rank, ranks)
    return folder
