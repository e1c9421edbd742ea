"""Calls of the overloads that have a converter and that OpInfo's samples may not reach."""

import torch

from tcsched._compiler.frontend.torch.call import operators


def calls(x, n):
    """`x` is a float tensor of the shape [2, 3, 4, 5, 6], and `n` an integer one of the shape [4, 5]."""
    matrix, vector, positive, at = x[0, 0, 0], x[0, 0, 0, 0], x[0, 0, 0].abs() + 1, n % 5
    by_rank = {1: x[0, 0], 2: x[0], 3: x}
    table = [
        ("add.Scalar sub.Scalar", matrix, 2, 3),
        ("mul.Scalar div.Scalar fmod.Scalar remainder.Scalar copysign.Scalar", matrix, -0.7),
        ("eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar pow.Tensor_Scalar", n, 3),
        ("remainder.Scalar_Tensor pow.Scalar", 2.5, positive),
        ("bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor", n, at),
        ("bitwise_left_shift.Tensor bitwise_right_shift.Tensor __lshift__.Tensor __rshift__.Tensor", n, at),
        ("bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar __lshift__.Scalar __rshift__.Scalar", n, 5),
        ("bitwise_left_shift.Tensor_Scalar bitwise_right_shift.Tensor_Scalar", n, 2),
        ("bitwise_and.Scalar_Tensor bitwise_or.Scalar_Tensor bitwise_xor.Scalar_Tensor", 6, n),
        ("bitwise_not any min max prod alias", n),
        ("acos asinh atan atanh cosh exp2 erfc mean", matrix.tanh() * 0.9),
        ("acosh log10", positive),
        ("hypot clamp.Tensor copy", matrix, vector),
        ("clamp hardtanh", matrix, -0.5, 0.25),
        ("any.dim prod.dim_int sort", n, 1),
        ("any.dims mean.dim permute_copy flip", matrix, [1, 0]),
        ("view_copy", matrix, [3, 10]),
        ("as_strided_copy", matrix.clone(), [2, 2], [7, 2], 1),
        ("addmv", matrix[:, 0], matrix, vector),
        ("_sparse_addmm", matrix[:, 0], matrix, matrix.T),
        ("upsample_nearest1d.vec", by_rank[1], None, [1.7]),
        ("_int_mm", n.to(torch.int8), n.T.to(torch.int8)),
        ("scatter.src", matrix, 0, at[:1], -matrix),
        ("scatter.value", matrix, 0, at, 2.0),
        ("one_hot", at, 5),
        ("_upsample_bicubic2d_aa _upsample_bilinear2d_aa upsample_bicubic2d upsample_bilinear2d", x[0], [3, 8], False),
        ("_upsample_bicubic2d_aa.vec _upsample_bilinear2d_aa.vec", x[0], None, False, [0.7, 1.5]),
        ("upsample_linear1d", by_rank[1], [9], True),
        ("upsample_trilinear3d", x, [3, 7, 6], True),
    ]
    for rank, image in by_rank.items():
        table += [
            (f"reflection_pad{rank}d replication_pad{rank}d", image, [1, 2] * rank),
            (f"max_pool{rank}d max_pool{rank}d_with_indices", image, [3] * rank, [2] * rank, [1] * rank),
            (f"_adaptive_avg_pool{rank}d upsample_nearest{rank}d _upsample_nearest_exact{rank}d", image, [7] * rank),
        ]
    aten = torch.ops.aten
    results = [op(*args) for names, *args in table for op in operators(names)]
    results += [
        aten.div.Scalar_mode(n, 4, rounding_mode="floor"),
        aten._weight_int8pack_mm(x.view(-1, 16), (x.view(-1, 16)[:8] * 9).char(), x.flatten()[:8] / 9),
        aten._weight_int4pack_mm_for_cpu(x.flatten()[:64].view(2, 32), *_int4_weight()),
        aten.sort.stable(n, stable=True, descending=True),
        aten.scatter.reduce(matrix, 0, at, -matrix, reduce="add"),
        aten.scatter.value_reduce(matrix, 0, at, 2.0, reduce="multiply"),
        aten.scalar_tensor(n[0, 0].item()) + torch.full((2,), 1.5),
        torch.arange(1, n.nonzero().shape[0] + 1, 2) * torch.tensor([[1], [2]], dtype=torch.uint8),
        *(each.copy_(matrix) + each.shape[0] for each in _empty_tensors(matrix)),
        *_quantized(matrix, positive[0, :1] / 50, n[0, :1]),
    ]
    return torch.utils._pytree.tree_leaves(results)


def _quantized(x, scale, zero_point):
    ops, limits = torch.ops.quantized_decomposed, (-128, 127)
    for overload, *parameters in (
        ("default", 0.02, 3, *limits),
        ("tensor", scale, zero_point, *limits),
        ("tensor2", scale, zero_point, *map(torch.tensor, limits)),
    ):
        steps = getattr(ops.quantize_per_tensor, overload)(x, *parameters, torch.int8)
        yield getattr(ops.dequantize_per_tensor, overload)(steps, *parameters, torch.int8)
    yield ops.dequantize_per_channel(steps, x[0].abs(), None, 1, *limits, torch.int8)


def _int4_weight():
    integers = torch.arange(16 * 32, dtype=torch.int32).view(16, 32) % 13
    return torch.ops.aten._convert_weight_to_int4pack_for_cpu(integers, 1), 32, torch.arange(32.0).view(1, 16, 2) / 64


def _empty_tensors(like):
    strides = (1, like.shape[0])
    yield from (torch.empty(like.shape), torch.empty_strided(like.shape, strides))
    yield from (torch.empty_permuted(like.shape, (1, 0)), like.new_empty_strided(like.shape, strides))
