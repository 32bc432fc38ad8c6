"""The shapes of real models' parameters."""

from itertools import pairwise


def get_dense_shapes(*sizes):
    return [shape for fan_in, fan_out in pairwise(sizes) for shape in [(fan_in, fan_out), (fan_out,)]]


def get_resnet_shapes(stem, widths, blocks, classes):
    def get_convolution_shapes(fan_out, fan_in, size):
        return [(fan_out, fan_in, size, size), (fan_out,), (fan_out,)]  # with its batch normalisation

    shapes, previous_width = get_convolution_shapes(widths[0], 3, stem), widths[0]
    for width in (width for width in widths for _ in range(blocks)):
        shapes += get_convolution_shapes(width, previous_width, 3) + get_convolution_shapes(width, width, 3)
        shapes += get_convolution_shapes(width, previous_width, 1) if width != previous_width else []
        previous_width = width
    return shapes + get_dense_shapes(previous_width, classes)


def get_transformer_shapes(vocabulary, context, width, layers):
    norm = [(width,), (width,)]
    block = (
        norm
        + get_dense_shapes(width, 3 * width)
        + get_dense_shapes(width, width)
        + norm
        + get_dense_shapes(width, 4 * width, width)
    )
    return [(vocabulary, width), (context, width), *block * layers, *norm]


MLP = get_dense_shapes(784, 256, 128, 10)
MODELS = {
    "LeNet-5": [(6, 1, 5, 5), (6,), (16, 6, 5, 5), (16,), *get_dense_shapes(400, 120, 84, 10)],
    "MLP 784-256-128-10": MLP,
    "ResNet-20": get_resnet_shapes(3, [16, 32, 64], 3, 10),
    "transformer, 4 x 128": get_transformer_shapes(65, 64, 128, 4),
    "200 arrays of 4 Ki": [(4096,)] * 200,
    "500 arrays of 50": [(50,)] * 500,
    "ResNet-18": get_resnet_shapes(7, [64, 128, 256, 512], 2, 1000),
    "transformer, 6 x 384": get_transformer_shapes(30522, 512, 384, 6),
}
