"""Running SmolLM2, as either exporter writes it."""

import numpy as np

LAYERS, KV_HEADS, HEAD_SIZE = 30, 3, 64


def step(session, tokens, cache=None):
    """The logits of these tokens, and the cache after them."""
    inputs = {value.name: value.type for value in session.get_inputs()}
    dtype = np.float16 if "float16" in inputs["past_key_values.0.key"] else np.float32
    parts = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
    cache = cache or [np.zeros((1, KV_HEADS, 0, HEAD_SIZE), dtype)] * len(parts)
    past = cache[0].shape[2]
    feeds = {
        "input_ids": np.array([tokens], np.int64),
        "attention_mask": np.ones((1, past + len(tokens)), np.int64),
        "position_ids": past + np.arange(len(tokens))[None],
        **{f"past_key_values.{part}": array for part, array in zip(parts, cache, strict=True)},
    }
    wanted = ["logits", *(f"present.{part}" for part in parts)]
    logits, *cache = session.run(wanted, {name: feeds[name] for name in inputs})
    return logits[0].astype(np.float64), cache


def generate(session, prompt, count, choose=np.argmax):
    tokens, (logits, cache) = [], step(session, prompt)
    while len(tokens) < count:
        tokens.append(int(choose(logits[-1])))
        logits, cache = step(session, tokens[-1:], cache)
    return tokens


def perplexity(session, texts):
    losses = []
    for tokens in texts:
        logits = step(session, tokens[:-1])[0]
        logits -= logits.max(axis=1, keepdims=True)
        chosen = logits[np.arange(len(logits)), tokens[1:]]
        losses.extend(np.log(np.exp(logits).sum(axis=1)) - chosen)
    return float(np.exp(np.mean(losses)))
