"""The validated options of one run of the pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from glufuse.session_options import Effect, Effects
from glufuse.workspace.targets import CPU, Target

# Besides the kinds of sites, `skip` takes this, to leave the selections of rows where they are.
SELECTION = "Selection"


@dataclass(frozen=True)
class Options:
    """`glufuse.options.Keywords` describes the fields that a caller chooses."""

    everywhere: bool = False
    skip: frozenset[str] = frozenset()
    target: Target = CPU
    workspace_budget: int | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    weights: ir.DataType | None = None
    precision: str | None = None
    accuracy_level: int | None = None
    logits: str | None = None
    unpad: bool = False
    # How the options of the session that will run the model change its results.
    effects: Effects = field(default_factory=dict)
    # The names of the weights that this session replaces, which must not be fused.
    overridden: frozenset[str] = frozenset()

    @property
    def rounds_activations(self) -> bool:
        """Whether `accuracy_level` applies. As in ONNX Runtime, a session can overrule it."""
        return self.accuracy_level is not None and Effect.FLOAT_ACTIVATIONS not in self.effects

    def for_session(self, effects: Effects, overridden: Iterable[str] = ()) -> Options:
        return dataclasses.replace(self, effects=effects, overridden=frozenset(overridden))

    def skipping(self, kinds: Iterable[str]) -> Options:
        return dataclasses.replace(self, skip=self.skip.union(kinds))
