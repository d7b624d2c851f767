"""LinearAttention in each of its forms, with its results in float64."""

from dataclasses import dataclass

import numpy as np
from support import contrib, models


@dataclass(frozen=True)
class Recurrence:
    key_dim: int = 16
    value_dim: int = 24
    query_heads: int = 2
    key_heads: int = 2
    heads: int = 2
    rule: str = "gated_delta"
    has_past: bool = True
    has_gate_node: bool = False
    decays_by_key: bool = False
    shares_beta: bool = False
    scale: float = 0.0
    dtype: str = "float32"

    @property
    def _gates(self):
        return ["decay"] * ("gated" in self.rule) + ["beta"] * ("delta" in self.rule)

    @property
    def constants(self):
        random = np.random.default_rng(0)
        both = {
            "dt_bias": random.standard_normal(self.heads),
            "decay_scale": random.uniform(-2, 0, self.heads),
        }
        return {name: x.astype(np.float32) for name, x in both.items() if self.has_gate_node}

    def model(self):
        feeds, nodes = self.feeds(1), []
        inputs = [
            name if name in feeds else "" for name in ("q", "k", "v", "past", "decay", "beta")
        ]
        if self.has_gate_node:
            gates = [f"gated_{name}" for name in self._gates]
            nodes.append(
                contrib.node("LinearAttentionGate", ["decay", *self.constants, inputs[5]], gates)
            )
            inputs[4:] = gates
        stated = {
            "q_num_heads": self.query_heads,
            "kv_num_heads": self.heads,
            "update_rule": self.rule,
            "scale": self.scale,
        }
        nodes.append(contrib.node("LinearAttention", inputs, ["y", "present"], **stated))
        return contrib.model(nodes, feeds, {"y": 3, "present": 4}, self.constants, static=["past"])

    def feeds(self, tokens, batch=2):
        random, rows = np.random.default_rng(tokens), (batch, tokens)
        keys = random.standard_normal((*rows, self.key_heads, self.key_dim))
        keys /= np.linalg.norm(keys, axis=3, keepdims=True)
        feeds = {
            "q": random.standard_normal((*rows, self.query_heads * self.key_dim)),
            "k": keys.reshape(*rows, self.key_heads * self.key_dim),
            "v": random.standard_normal((*rows, self.heads * self.value_dim)),
        }
        if self.has_past:
            feeds["past"] = random.standard_normal(
                (batch, self.heads, self.key_dim, self.value_dim)
            )
        gates = {
            "decay": random.uniform(
                -1, 0, (*rows, self.heads * (self.key_dim if self.decays_by_key else 1))
            ),
            "beta": random.uniform(0, 1, (*rows, 1 if self.shares_beta else self.heads)),
        }
        feeds |= {name: gates[name] for name in self._gates}
        return {name: array.astype(self.dtype) for name, array in feeds.items()}

    def exact(self, feeds):
        x = {name: array.astype(float) for name, array in feeds.items()}
        if self.has_gate_node:
            x["decay"] = (
                np.logaddexp(0, x["decay"] + self.constants["dt_bias"])
                * self.constants["decay_scale"]
            )
            x |= {"beta": contrib.sigmoid(x["beta"])} if "beta" in x else {}
        batch, tokens, _ = x["q"].shape
        result_heads = max(self.heads, self.query_heads)
        states = x.get("past", np.zeros((batch, self.heads, self.key_dim, self.value_dim)))
        y = np.zeros((batch, tokens, result_heads, self.value_dim))

        def part(name, entry, token, count, index, among):
            return x[name][entry, token].reshape(count, -1)[index * count // among]

        for entry, token in np.ndindex(batch, tokens):
            for head, state in enumerate(states[entry]):
                key = part("k", entry, token, self.key_heads, head, self.heads)
                update = part("v", entry, token, self.heads, head, self.heads)
                if "decay" in x:
                    state *= np.exp(part("decay", entry, token, self.heads, head, self.heads))[
                        :, None
                    ]
                if "beta" in x:
                    update = x["beta"][entry, token, head * (not self.shares_beta)] * (
                        update - key @ state
                    )
                state += np.outer(key, update)
            for head in range(result_heads):
                query = part("q", entry, token, self.query_heads, head, result_heads)
                y[entry, token, head] = query @ states[entry, head * self.heads // result_heads]
        scale = self.scale or self.key_dim**-0.5
        return [scale * y.reshape(batch, tokens, result_heads * self.value_dim), states]

    def run(self, kernel, feeds, threads=3):
        return contrib.run_kernel(kernel, models.fuse(self.model())[0], feeds, threads)


VARIANTS = [
    Recurrence(),
    Recurrence(128, 128, 1, 1, 2, has_gate_node=True, scale=1.0),
    Recurrence(7, 65, 6, 1, 2, "delta", shares_beta=True),
    Recurrence(33, 1, rule="gated", has_gate_node=True, has_past=False),
    Recurrence(1, 17, 4, 2, 2, "linear", scale=0.5),
    Recurrence(9, 31, decays_by_key=True),
]
