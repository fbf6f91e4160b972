"""Other libraries' batch norms, as the fuzzer takes them."""

import pytest

ONNX_MODEL = """<ir_version: 8, opset_import: ["": 15]>
g (float[] x, float[] w, float[] b, float[] m, float[] v) => (float[] y)
{{ {outputs} = BatchNormalization<epsilon={eps:e}, training_mode={training:d}>(x, w, b, m, v) }}"""


def onnx_runtime():
    onnx, ort = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

    def inference(*arguments, training=False):
        outputs = "y, new_m, new_v" if training else "y"
        text = ONNX_MODEL.format(outputs=outputs, eps=arguments[5], training=training)
        session = ort.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
        return session.run(None, dict(zip("xwbmv", arguments, strict=False)))[0]

    def forward(x, weight, bias, eps):
        return inference(x, weight, bias, bias.copy(), bias.copy(), eps, training=True)

    return {"forward": forward, "inference": inference}


def flax():
    jax, linen = pytest.importorskip("jax"), pytest.importorskip("flax.linen")

    @jax.jit
    def forward(x, weight, bias, eps):
        layer = linen.BatchNorm(use_running_average=False, axis=1, epsilon=eps)
        return layer.apply({"params": {"scale": weight, "bias": bias}}, x, mutable=True)[0]

    @jax.jit
    def backward(dy, x, weight, eps):
        return jax.vjp(lambda *leaves: forward(*leaves, eps), x, weight, weight)[1](dy)

    return {"forward": forward, "backward": backward, "arrays": "jax"}
