from fastopt._kernels.layers.layers_baseline import *  # noqa: F403
