"""Named suites: the kernels of well-known networks as specs, each with the number of times that one pass runs it."""

Suite = list[tuple[str, int]]

_ENCODER_HEADS = "heads=12,head_dim=64,layout=BSHD,pitch=2304,offset=0x768x1536"


def _resnet50(batch: int, kernel_layout: str = "HWIO") -> Suite:
    """Version 1.5, which strides in the 3×3 convolution. Batch norm is folded into the bias."""

    def conv(size: int, ci: int, co: int, kernel: int, stride: int = 1, epilogue: str = "bias+relu") -> str:
        window = f"kernel={kernel},stride={stride},pad={kernel // 2},kernel_layout={kernel_layout}"
        return f"conv2d:n={batch},h={size},w={size},ci={ci},co={co},{window},epilogue={epilogue}"

    suite = [(conv(224, 3, 64, 7, 2), 1)]
    size, channels = 56, 64
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        reduced = size // stride
        suite += [
            (conv(size, channels, 4 * width, 1, stride, "bias"), 1),
            (conv(size, channels, width, 1), 1),
            (conv(size, width, width, 3, stride), 1),
            (conv(reduced, width, 4 * width, 1, 1, "bias+residual+relu"), blocks),
            (conv(reduced, 4 * width, width, 1), blocks - 1),
            (conv(reduced, width, width, 3), blocks - 1),
        ]
        size, channels = reduced, 4 * width
    return [*suite, (f"dense:m={batch},n=1000,k=2048,epilogue=bias", 1)]


def _bert_base(batch: int, tokens: int) -> Suite:
    layers, heads, rows = 12, 12 * batch, batch * tokens
    return [
        (f"dense:m={rows},n=768,k=768,epilogue=bias", 3 * layers),
        (f"batch_matmul:b={heads},m={tokens},n={tokens},k=64", layers),
        (f"batch_matmul:b={heads},m={tokens},n=64,k={tokens},transpose_b=0", layers),
        (f"dense:m={rows},n=768,k=768,epilogue=bias+residual", layers),
        (f"dense:m={rows},n=3072,k=768,epilogue=bias+gelu", layers),
        (f"dense:m={rows},n=768,k=3072,epilogue=bias+residual", layers),
    ]


def _fused_bert_base(batch: int, tokens: int) -> Suite:
    """As a compiled model runs it, with one projection for Q, K and V, and attention as one kernel."""
    layers, rows = 12, batch * tokens
    return [
        (f"dense:m={rows},n=2304,k=768,epilogue=bias", layers),
        (f"attention:b={batch},seq_q={tokens},seq_kv={tokens},{_ENCODER_HEADS},mask=bool,mask_axes=bk", layers),
        *_bert_base(batch, tokens)[-3:],
    ]


def _llama3_8b(tokens: int, sequences: int) -> Suite:
    """The GEMMs with weights, with Q, K and V as one and gate and up as one. Each sequence needs one row of logits."""
    layers = 32
    return [
        (f"dense:m={tokens},n=6144,k=4096", layers),
        (f"dense:m={tokens},n=4096,k=4096", layers),
        (f"dense:m={tokens},n=28672,k=4096", layers),
        (f"dense:m={tokens},n=4096,k=14336", layers),
        (f"dense:m={sequences},n=128256,k=4096", 1),
    ]


def _attention() -> Suite:
    """Of BERT-base and ViT-B/16, from a merged projection, and of Llama 3 8B in prefill and in decoding."""
    llama = "heads=32,kv_heads=8,head_dim=128,layout=BSHD+BHSD+BHSD+BSHD"
    return [
        (f"attention:b=8,seq_q=128,seq_kv=128,{_ENCODER_HEADS},mask=bool,mask_axes=bk", 12),
        (f"attention:b=8,seq_q=512,seq_kv=512,{_ENCODER_HEADS},mask=bool,mask_axes=bk", 12),
        (f"attention:b=32,seq_q=197,seq_kv=197,{_ENCODER_HEADS}", 12),
        (f"attention:b=1,seq_q=2048,seq_kv=2048,{llama},causal=top_left", 32),
        (f"attention:b=1,seq_q=1,seq_kv=4096,{llama}", 32),
        (f"attention:b=16,seq_q=1,seq_kv=2048,{llama}", 32),
    ]


# An operator's name stands for its workloads in these. Programs rely on those lists, so later suites stay out.
BASE_SUITES: dict[str, Suite] = {
    "resnet50": _resnet50(batch=1),
    "resnet50-batch32": _resnet50(batch=32),
    "bert": _bert_base(batch=8, tokens=128),
    "llm-decode": _llama3_8b(tokens=1, sequences=1) + _llama3_8b(tokens=16, sequences=16),
    "llm-prefill": _llama3_8b(tokens=2048, sequences=1),
    "attention": _attention(),
    "squares": [
        (f"dense:m={size},n={size},k={size},dtype={dtype}", 1)
        for dtype in ("float16", "int8")
        for size in (1024, 2048, 4096, 8192, 16384)
    ],
}
SUITES: dict[str, Suite] = {
    **BASE_SUITES,
    "resnet50-ohwi": _resnet50(batch=1, kernel_layout="OHWI"),
    "resnet50-batch32-ohwi": _resnet50(batch=32, kernel_layout="OHWI"),
    "bert-base": _fused_bert_base(batch=8, tokens=128),
    "bert-base-batch32": _fused_bert_base(batch=32, tokens=128),
}
