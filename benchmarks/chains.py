"""Builds long graphs of the kinds that can make an optimizer's time grow faster than the graph."""

from __future__ import annotations

import onnx

# Each step leads from x# to xNEXT. In a chain, # becomes its number and NEXT the following one.
STEPS = {
    "SwiGLUs": "s# = Sigmoid(x#) t# = Mul(x#, s#) xNEXT = Mul(t#, b)",
    "Slices": "xNEXT = Slice(x#, one, end)",
    "shape arithmetic": "e# = Add(h#, one) hNEXT = Mul(h#, e#) xNEXT = Reshape(x#, hNEXT)",
    "no-op Casts": "xNEXT = Cast<to=1>(x#)",
    "Casts to float16 and back": "n# = Cast<to=10>(x#) xNEXT = Cast<to=1>(n#)",
    "Casts, each read by a site": "xNEXT = Cast<to=1>(x#) r# = Relu(xNEXT) uNEXT = Mul(r#, u#)",
    "products of one gate": "s# = Sigmoid(b) t# = Mul(s#, x#) xNEXT = Mul(t#, b)",
    "function calls": "xNEXT = local.Gate(x#, b)",
    "attention": "k# = Transpose(x#) s# = MatMul(x#, k#) p# = Softmax(s#) xNEXT = MatMul(p#, b)",
    "MLPs with one weight": "g# = MatMul(x#, w) v# = MatMul(x#, w) r# = Relu(g#) k# = Mul(r#, v#)"
    " xNEXT = MatMul(k#, w)",
}
_GATE = '<domain: "local", opset_import: ["": 20]> Gate (x, v) => (y) { r = Relu(x) y = Mul(r, v) }'


def chain(name: str, nodes: int) -> onnx.ModelProto:
    step = STEPS[name]
    count = nodes // (step.count(" = ") * (2 if "local" in step else 1))
    steps = (step.replace("#", str(n)).replace("NEXT", str(n + 1)) for n in range(count))
    outputs = f"float[] x{count}" + (f", float[] u{count}" if "u#" in step else "")
    return onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20, "local": 1]>'
        f"g (float[N,2] x0, float[N,2] b, float[N,2] u0) => ({outputs})"
        f"<int64[1] one = {{1}}, int64[1] end = {{{2**63 - 1}}}, float[2,2] w = {{1, 2, 3, 4}}>"
        f"{{ h0 = Shape(x0) {' '.join(steps)} }}" + (_GATE if "local" in step else "")
    )
