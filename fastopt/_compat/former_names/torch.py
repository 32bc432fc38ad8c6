"""Former names that stored pickles of `fastopt.torch` objects refer to."""

FORMER_NAMES: dict[str, dict[str, str]] = {
    "fastopt._adapters.torch.deferred": {"int8_state": "fastopt.torch._quantized:dequantize_state"},
    "fastopt._adapters.torch.groups": {"ScheduledRate": "fastopt._compat.torch_formats:ScheduledRate"},
    "fastopt._adapters.torch.optimizer": {
        "Optimizer": "fastopt.torch:Optimizer",
        "adapt": "fastopt.torch:adapt",
    },
}
