"""A small random sentence model in the hub's layout, and its features computed plainly."""

import json

import numpy as np
import safetensors.numpy
import scipy
import tokenizers

TOPICS = {
    "card": "card pin chip lost stolen",
    "loan": "loan rate interest borrow repay",
    "app": "app login crash update phone",
}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "query", ":", *" ".join(TOPICS.values()).split(), "my"]
WIDTH, HEADS, DEPTH, POSITIONS = 32, 2, 2, 100


def texts(count, seed=0):
    """So many texts of each topic, and their labels."""
    rng, labels = np.random.RandomState(seed), np.repeat(list(TOPICS), count).tolist()
    drawn = (rng.choice([*TOPICS[label].split(), "my"], rng.randint(6, 14)) for label in labels)
    return [" ".join(words) for words in drawn], labels


def tokenizer():
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece({w: n for n, w in enumerate(WORDS)}))
    made.normalizer = tokenizers.normalizers.BertNormalizer()
    made.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    made.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return made


def tensors(seed=0):
    shapes = {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}
    for name, count in {"word": len(WORDS), "position": POSITIONS, "token_type": 2}.items():
        shapes[f"embeddings.{name}_embeddings"] = count, WIDTH
    for block in (f"encoder.layer.{index}." for index in range(DEPTH)):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            shapes[f"{block}attention.{name}"] = WIDTH, WIDTH
        shapes |= {f"{block}{name}output.LayerNorm": (WIDTH,) for name in ("attention.", "")}
        shapes[f"{block}intermediate.dense"] = 4 * WIDTH, WIDTH
        shapes[f"{block}output.dense"] = WIDTH, 4 * WIDTH
    rng, found = np.random.RandomState(seed), {}
    for name, shape in shapes.items():
        found[f"{name}.weight"] = rng.normal("Norm" in name, 1 if "word" in name else 0.1, shape)
        if "_embeddings" not in name:
            found[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])
    return {name: np.float32(values) for name, values in found.items()}


def write(folder, pooling="mean_tokens", modules=("Pooling", "Normalize"), card="", seed=0):
    (folder / "1_Pooling").mkdir(parents=True)
    safetensors.numpy.save_file(tensors(seed), folder / "model.safetensors")
    tokenizer().save(str(folder / "tokenizer.json"))
    files = {
        "config": dict(model_type="bert", num_hidden_layers=DEPTH, num_attention_heads=HEADS),
        "modules": [{"type": f"sentence_transformers.models.{name}"} for name in modules],
        "sentence_bert_config": {"max_seq_length": 80},
        "1_Pooling/config": {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "README.md").write_text(card)
    return folder


def token_states(text):
    """The last block's output for one text, by BERT's formulas."""
    weights, cutter = tensors(), tokenizer()
    cutter.enable_truncation(80)
    ids = cutter.encode(text).ids

    def dense(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        return scipy.stats.zscore(x, 1) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    word, place, kind = (
        weights[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type")
    )
    x = norm("embeddings.LayerNorm", np.float64(word[ids]) + place[: len(ids)] + kind[0])
    for block in (f"encoder.layer.{index}." for index in range(DEPTH)):
        parts = (
            np.hsplit(dense(f"{block}attention.self.{n}", x), HEADS)
            for n in ("query", "key", "value")
        )
        mixed = [scipy.special.softmax(q @ k.T / 4, 1) @ v for q, k, v in zip(*parts, strict=True)]
        x = norm(
            f"{block}attention.output.LayerNorm",
            x + dense(f"{block}attention.output.dense", np.hstack(mixed)),
        )
        hidden = dense(f"{block}intermediate.dense", x)
        x = norm(
            f"{block}output.LayerNorm",
            x + dense(f"{block}output.dense", hidden * scipy.special.ndtr(hidden)),
        )
    return x
