"""Tiny encoders of several families, each with its own kind of tokenizer, and a quick tagging job."""

import json

from helpers import REPOSITORY

import trainnb

SAMPLE = REPOSITORY / "trainnb/samples/entities"
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 24}
OWN_SIZES = {
    "distilbert": {"hidden_dim": 24},
    "electra": {"embedding_size": 8},
    "albert": {"embedding_size": 8},
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False},
}


def sentences(name="train"):
    """The sample's words and tags, read without trainnb."""
    blocks = (SAMPLE / f"{name}.conll").read_text().strip().split("\n\n")
    return [tuple(map(list, zip(*map(str.split, block.splitlines()), strict=True))) for block in blocks]


def make_tokenizer(family):
    """Byte-level BPE, SentencePiece's unigrams or WordPiece, as the family has. The same on every call."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    letters = sorted({letter for words, _ in sentences() for letter in "".join(words)})
    common = ["the", "in", "to", "of", "and", "has"]
    if family in ("roberta", "modernbert", "mpnet", "gpt2"):
        merges = [("Ġ" + word[:end], word[end]) for word in common for end in range(len(word))]
        merges = list(dict.fromkeys(merges))
        tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(ByteLevel.alphabet()), *map("".join, merges), "<mask>"]
        kind = transformers.GPT2Tokenizer if family == "gpt2" else transformers.RobertaTokenizer
        return kind(vocab={token: index for index, token in enumerate(tokens)}, merges=merges)
    if family in ("xlm-roberta", "deberta-v2"):
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", *letters, *(f"▁{word}" for word in common), "<mask>"]
        return transformers.XLMRobertaTokenizer(vocab=[(token, -1.0) for token in tokens])
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{one}" for one in letters), *common]
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}, do_lower_case=False)


def make_encoder(folder, family="bert", head="", **more):
    """A two-layer model with random weights. `head` is like `ForMaskedLM`."""
    import torch
    import transformers

    tokenizer = make_tokenizer(family)
    tokenizer.save_pretrained(folder)
    values = {**SIZES, "vocab_size": len(tokenizer), "initializer_range": 0.2, **OWN_SIZES.get(family, {})}
    for name in ("pad", "bos", "eos", "cls", "sep"):
        values[f"{name}_token_id"] = getattr(tokenizer, f"{name}_token_id")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **values | more)
    getattr(transformers, f"AutoModel{head}").from_config(config).save_pretrained(folder)
    return folder


def tagging_job(model, overrides=None, **parameters):
    """Four updates on the embedded sample."""
    start = trainnb.preset(
        "tagging", model=model, max_steps=4, learning_rate=3e-3, dropout=0, processes=1, device="cpu"
    )
    return trainnb.change(start, overrides, **parameters)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
