"""Small networks of the kinds that people export."""

import numpy as np

from tests.compiler.frontend.support import Net, normal


def residual_network(batch=1, declared=None, batch_norm=True, size=16):
    """A stem, a block with a projection, a block without one, and a classifier."""
    net = Net()

    def conv(x, inputs, outputs, kernel, stride=1):
        seed = len(net.nodes)
        weight = normal(outputs, inputs, kernel, kernel, seed=seed, scale=(inputs * kernel**2) ** -0.5)
        bias = None if batch_norm else normal(outputs, seed=seed, scale=0.3)
        y = net.op("Conv", x, weight, *([] if batch_norm else [bias]), pads=[kernel // 2] * 4, strides=[stride] * 2)
        if not batch_norm:
            return y
        gamma, beta, mean, spread = (normal(outputs, seed=seed + index, scale=0.3) for index in range(4))
        return net.op("BatchNormalization", y, 1 + gamma, beta, mean, 1 + abs(spread))

    x = net.input("pixels", normal(batch, 3, size, size), declared)
    x = net.op("MaxPool", net.op("Relu", conv(x, 3, 16, 3)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for inputs, stride in ((16, 2), (32, 1)):
        y = conv(net.op("Relu", conv(x, inputs, 16, 3, stride)), 16, 32, 1)
        x = net.op("Relu", net.op("Add", y, x if stride == 1 else conv(x, inputs, 32, 1, stride)))
    x = net.op("Relu", conv(x, 32, 32, 1))
    pooled = net.op("Flatten", net.op("GlobalAveragePool", x))
    return net.model(net.op("Gemm", pooled, normal(10, 32, scale=0.2), normal(10), transB=1)), net.feeds


def encoder_feeds(batch, length):
    ids = np.random.default_rng(0).integers(0, 50, (batch, length))
    return {"ids": ids, "mask": (np.arange(length) < length - np.arange(batch)[:, None] - 1).astype(np.int64)}


def encoder(width=32, heads=2, positions=40):
    """One transformer layer as older exporters write it, with its shapes computed in the graph."""
    net = Net(opset=17)
    ids, mask = (net.input(name, array, ["batch", "length"]) for name, array in encoder_feeds(1, 4).items())
    batch, length = (net.op("Unsqueeze", net.op("Gather", net.op("Shape", ids), axis), [0]) for axis in range(2))

    def dense(x, inputs, outputs):
        seed = len(net.nodes)
        matmul = net.op("MatMul", x, normal(inputs, outputs, seed=seed, scale=inputs**-0.5))
        return net.op("Add", normal(outputs, seed=seed, scale=0.1), matmul)

    def split(x, order):
        return net.op(
            "Transpose", net.op("Reshape", x, net.op("Concat", batch, length, [heads, -1], axis=0)), perm=order
        )

    def norm(x):
        return net.op("LayerNormalization", x, 1 + normal(width, scale=0.1), normal(width, seed=1, scale=0.1))

    places = net.op("Slice", normal(1, positions, width), [0], length, [1])
    x = norm(net.op("Add", net.op("Gather", normal(50, width), ids), places))
    query, key, value = (split(dense(x, width, width), order) for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    hidden = net.op("Sub", np.float32(1), net.op("Cast", net.op("Unsqueeze", mask, [1, 2]), to=1))
    scores = net.op("Div", net.op("MatMul", query, key), np.float32(4))
    weights = net.op("Softmax", net.op("Add", scores, net.op("Mul", hidden, np.finfo(np.float32).min)))
    mixed = net.op("Transpose", net.op("MatMul", weights, value), perm=[0, 2, 1, 3])
    mixed = net.op("Reshape", mixed, net.op("Concat", batch, length, [-1], axis=0))
    x = norm(net.op("Add", dense(mixed, width, width), x))
    inner = dense(x, width, 2 * width)
    gate = net.op("Add", net.op("Erf", net.op("Div", inner, np.float32(2**0.5))), np.float32(1))
    inner = net.op("Mul", net.op("Mul", inner, gate), np.float32(0.5))
    return net.model(norm(net.op("Add", dense(inner, 2 * width, width), x)))
