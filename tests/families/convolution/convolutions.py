"""Builds a convolution with everything that its node can absorb, and its result in float64."""

import functools
from dataclasses import dataclass

import numpy as np
from families.activation import gates
from support import models

ACTIVATIONS = {**gates.ALONE, "none": ("t = Identity(a)", lambda a: a)}
NUMBERS = {**gates.LIMITS, "twice": np.float32([1, 1, 2, 2]), "none": np.float32([])}
NUMBERS |= {"start": [3], "end": [-2], "axis": [1]}


def windows(x, kernel, strides=(1, 1), dilations=(1, 1), pads=(0, 0, 0, 0), fill=0):
    """Returns every window of x, as [batch, channel, y, x, kernel y, kernel x]."""
    padded = np.pad(x, [(0, 0), (0, 0), pads[0::2], pads[1::2]], constant_values=fill)
    spans = [(taps - 1) * step + 1 for taps, step in zip(kernel, dilations, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(padded, spans, (2, 3))
    return view[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]


def channels_last(array):
    return np.ascontiguousarray(np.moveaxis(array, 1, -1))


def inputs_of(feeds):
    """Returns a layer's feeds as its fused node takes them."""
    names = sorted(feeds, key=lambda name: (name != "gate", name != "r", name))
    return [channels_last(feeds[name]) for name in names]


def alone(model, index=0):
    """Returns a copy of the model with only one of its fused nodes, for the test host to run."""
    model = type(model).FromString(model.SerializeToString())
    for node in models.fused_nodes(model)[:index] + models.fused_nodes(model)[index + 1 :]:
        model.graph.node.remove(node)
    return model


@functools.cache
def fused(description, **options):
    model, report = models.fuse(description.model(), **options)
    assert "Conv" not in models.op_types(model), (models.reasons(report), report.warnings)
    return model


@dataclass(frozen=True)
class ConvLayer:
    """A convolution of the Concat of x0, x1, ..., whose numbers of channels are `channels`."""

    channels: tuple = (12,)
    out_channels: int = 20
    kernel: tuple = (1, 1)
    strides: tuple = (1, 1)
    dilations: tuple = (1, 1)
    pads: tuple | str = (0, 0, 0, 0)
    depthwise: bool = False
    activation: str = "Swish"
    sliced: bool = False  # x0 and the residual have five more channels
    upsampled: bool = False  # x0 has half the height and width
    gated: bool = False
    residual: bool = False
    activates_sum: bool = False  # the activation follows the residual
    gate_half: int | None = None  # it is a GLU, with twice the filters
    sequence: bool = False  # the images have no height, and the window's must be 1

    @property
    def filters(self):
        return self.out_channels * (1 if self.gate_half is None else 2)

    @functools.cached_property
    def constants(self):
        random, in_channels = np.random.default_rng(0), 1 if self.depthwise else sum(self.channels)
        weights = random.standard_normal((self.filters, in_channels, *self._sides(self.kernel)))
        weights /= np.sqrt(weights[0].size)
        constants = {"w": weights.astype("f4"), "b": random.standard_normal(self.filters, "f4")}
        if self.activation == "PRelu":
            constants["slopes"] = random.standard_normal((self.filters, *self._sides((1, 1))), "f4")
        return constants

    def _sides(self, values):
        """Keeps those of a height and a width, or of two such pairs, that the images have."""
        return list(values[1::2] if self.sequence else values)

    def _activation(self):
        if self.activation != "PRelu":
            return ACTIVATIONS[self.activation]
        slopes = self.constants["slopes"].reshape(-1, 1, 1)
        return "t = PRelu(a, slopes)", lambda a: np.where(a < 0, a * slopes, a)

    def model(self, opset=20, dtype="float32"):
        pixels, one_pixel = (",".join(self._sides(sides)) for sides in ("??", "11"))
        widths = [self.channels[0] + 5 * self.sliced, *self.channels[1:]]
        inputs = [f"T[?,{width},{pixels}] x{n}" for n, width in enumerate(widths)]
        names = [f"x{n}" for n in range(len(widths))]
        body = ""
        if self.sliced:
            body, names[0] = f"{body} cut = Slice({names[0]}, start, end, axis)", "cut"
        if self.upsampled:
            body, names[0] = f"{body} grown = Resize({names[0]}, none, twice)", "grown"
        join = "Concat<axis=1>" if len(names) > 1 else "Identity"
        body, image = f"{body} joined = {join}({', '.join(names)})", "joined"
        if self.gated:
            inputs.append(f"T[?,{sum(self.channels)},{one_pixel}] gate")
            body, image = f"{body} scaled = Mul(joined, gate)", "scaled"
        lists = {"strides": self.strides, "dilations": self.dilations, "pads": self.pads}
        window = ", ".join(
            f'auto_pad="{values}"' if isinstance(values, str) else f"{name}={self._sides(values)}"
            for name, values in lists.items()
        )
        group = self.out_channels if self.depthwise else 1
        body += f" c = Conv<{window}, group={group}>({image}, w, b) "
        if self.residual:
            inputs.append(f"T[?,{self.out_channels + 5 * self.sliced},{pixels}] r")
            body += " q = Slice(r, start, end, axis)" if self.sliced else " q = Identity(r)"
        activate = self._activation()[0]
        if self.activates_sum:
            body += f" a = Add(c, q) {activate} y = Identity(t)"
        else:
            if self.gate_half is None:
                body += f" a = Identity(c) {activate} u = Identity(t)"
            else:
                halves = "v, a" if self.gate_half else "a, v"
                count = ", num_outputs=2" * (opset >= 18)
                body += f" {halves} = Split<axis=1{count}>(c) {activate} u = Mul(v, t)"
            body += " y = Add(q, u)" if self.residual else " y = Identity(u)"
        constants = {name: x.astype(dtype) for name, x in self.constants.items()}
        constants |= {name: x for name, x in NUMBERS.items() if f" {name}" in body}
        signature = f"({', '.join(inputs)}) => (T[?,{self.out_channels},{pixels}] y)"
        return models.parse(signature, body, constants, opset=opset, dtype=dtype)

    def feeds(self, height, width, batch=2):
        random, feeds = np.random.default_rng(1), {}
        if self.upsampled:
            height, width = height + height % 2, width + width % 2
        for n, channels in enumerate(self.channels):
            shrink = 1 + (self.upsampled and n == 0)
            shape = (
                batch,
                channels + 5 * (self.sliced and n == 0),
                height // shrink,
                width // shrink,
            )
            feeds[f"x{n}"] = random.standard_normal(shape, "f4")
        if self.gated:
            feeds["gate"] = random.random((batch, sum(self.channels), 1, 1), "f4")
        if self.residual:
            sides = self.windows_of(np.zeros((1, 1, height, width))).shape[2:4]
            feeds["r"] = random.standard_normal(
                (batch, self.out_channels + 5 * self.sliced, *sides), "f4"
            )
        return {name: x[:, :, 0] if self.sequence else x for name, x in feeds.items()}

    def windows_of(self, x):
        pads = self.pads
        if isinstance(pads, str):
            sizes = zip(x.shape[2:], self.kernel, self.strides, strict=True)
            totals = [max(taps - (side % stride or stride), 0) for side, taps, stride in sizes]
            before = [(total + (pads == "SAME_LOWER")) // 2 for total in totals]
            pads = (*before, totals[0] - before[0], totals[1] - before[1])
        return windows(x, self.kernel, self.strides, self.dilations, pads)

    def exact(self, feeds):
        x = {name: array.astype(np.float64) for name, array in feeds.items()}
        if self.sequence:
            x = {name: array[:, :, None] for name, array in x.items()}
        if self.sliced:
            for name in {"x0", "r"} & x.keys():
                x[name] = x[name][:, 3:-2]
        if self.upsampled:
            x["x0"] = x["x0"].repeat(2, 2).repeat(2, 3)
        image = np.concatenate([x[f"x{n}"] for n in range(len(self.channels))], 1) * x.get(
            "gate", 1
        )
        weights, bias = self.constants["w"], self.constants["b"]
        weights = weights.reshape(*weights.shape[:2], *self.kernel)
        with np.errstate(all="ignore"):
            if self.depthwise:
                sums = np.einsum("ncyxij,cij->ncyx", self.windows_of(image), weights[:, 0])
            else:
                sums = np.tensordot(self.windows_of(image), weights, ((1, 4, 5), (1, 2, 3)))
                sums = sums.transpose(0, 3, 1, 2)
            result = self._finish(sums + bias[:, None, None], x.get("r", 0))
        return result[:, :, 0] if self.sequence else result

    def _finish(self, sums, residual):
        activate = self._activation()[1]
        if self.activates_sum:
            return activate(sums + residual)
        if self.gate_half is None:
            return activate(sums) + residual
        halves = np.split(sums, 2, axis=1)
        return activate(halves[self.gate_half]) * halves[1 - self.gate_half] + residual

    def run(self, kernel, feeds, threads=1, **options):
        """Runs the fused node alone. Its result is channels-last."""
        return kernel.run(alone(fused(self, **options)), *inputs_of(feeds), threads=threads)
