"""Running SmolLM2, as either exporter writes it."""

import numpy as np

LAYERS, KV_HEADS, HEAD_SIZE = 30, 3, 64


def step(session, tokens, cache=None):
    """The logits of a batch of tokens, and the cache after them."""
    tokens = np.array(tokens, np.int64)
    batch, count = tokens.shape
    inputs = {value.name: value.type for value in session.get_inputs()}
    dtype = np.float16 if "float16" in inputs["past_key_values.0.key"] else np.float32
    parts = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
    cache = cache or [np.zeros((batch, KV_HEADS, 0, HEAD_SIZE), dtype)] * len(parts)
    past = cache[0].shape[2]
    feeds = {
        "input_ids": tokens,
        "attention_mask": np.ones((batch, past + count), np.int64),
        "position_ids": np.tile(past + np.arange(count), (batch, 1)),
        **{f"past_key_values.{part}": array for part, array in zip(parts, cache, strict=True)},
    }
    wanted = ["logits", *(f"present.{part}" for part in parts)]
    logits, *cache = session.run(wanted, {name: feeds[name] for name in inputs})
    return logits.astype(np.float64), cache


def generate(session, prompts, count, choose=np.argmax):
    """Each prompt with `count` more tokens. The prompts have one length."""
    texts, fresh, cache = [list(prompt) for prompt in prompts], prompts, None
    for _ in range(count):
        logits, cache = step(session, fresh, cache)
        for text, scores in zip(texts, logits[:, -1], strict=True):
            text.append(int(choose(scores)))
        fresh = [text[-1:] for text in texts]
    return texts


def perplexity(session, texts):
    losses = []
    for tokens in texts:
        logits = step(session, [tokens[:-1]])[0][0]
        logits -= logits.max(axis=1, keepdims=True)
        chosen = logits[np.arange(len(logits)), tokens[1:]]
        losses.extend(np.log(np.exp(logits, dtype=np.float32).sum(axis=1)) - chosen)
    return float(np.exp(np.mean(losses)))
