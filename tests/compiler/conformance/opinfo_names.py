"""The operators whose OpInfo samples are run, by OpInfo's names. `F.` stands for `nn.functional.`."""

_GROUPS = {
    "pooling": """F.adaptive_avg_pool1d F.adaptive_avg_pool2d F.adaptive_avg_pool3d F.adaptive_max_pool1d
        F.adaptive_max_pool2d F.adaptive_max_pool3d F.avg_pool1d F.avg_pool2d F.avg_pool3d F.max_pool1d F.max_pool2d
        F.max_pool3d F.max_unpool2d""",
    "resizing": """F.interpolate.nearest F.interpolate.nearest-exact F.interpolate.linear F.interpolate.bilinear
        F.interpolate.bicubic F.interpolate.trilinear F.interpolate.area _upsample_bilinear2d_aa F.grid_sample
        F.upsample_nearest F.pixel_shuffle F.pixel_unshuffle""",
    "padding": "constant_pad_nd F.pad.constant F.pad.reflect F.pad.replicate F.pad.replicate_negative F.pad.circular",
    "indexing": """__getitem__ gather index_select take take_along_dim F.embedding select slice narrow diagonal unfold
        as_strided F.unfold masked_fill searchsorted bucketize nonzero masked_select F.embedding_bag""",
    "scatter": """index_put index_add index_copy index_fill index_reduce.mean put scatter scatter_add scatter_reduce.sum
        scatter_reduce.prod scatter_reduce.mean scatter_reduce.amin scatter_reduce.amax select_scatter slice_scatter
        diagonal_scatter masked_scatter""",
    "norms": """F.layer_norm native_layer_norm F.group_norm native_group_norm F.instance_norm F.batch_norm F.rms_norm
        F.local_response_norm F.normalize F.cosine_similarity linalg.vector_norm softmax log_softmax cdist""",
    "reductions": """sum mean prod amax amin max.reduction_with_dim max.reduction_no_dim min.reduction_with_dim argmax
        argmin any all var std var_mean logsumexp count_nonzero cumsum cumprod cummax cummin sort topk median
        kthvalue""",
    "layers": """F.linear matmul mm bmm addmm baddbmm addbmm einsum F.conv1d F.conv2d F.conv3d F.conv_transpose1d
        F.conv_transpose2d F.scaled_dot_product_attention""",
    "activations": """F.relu F.relu6 F.hardtanh F.gelu F.silu F.leaky_relu F.elu F.hardswish F.softplus F.prelu F.glu
        sigmoid tanh""",
    "arithmetic": """add sub rsub mul div.no_rounding_mode div.floor_rounding div.trunc_rounding remainder fmod pow
        maximum minimum fmax fmin clamp where eq ne lt le gt ge logical_and logical_or logical_xor logical_not atan2
        copysign""",
    "functions": """abs neg sign signbit sqrt rsqrt reciprocal exp expm1 log log1p log2 sin cos tan asin sinh erf floor
        ceil trunc round round.decimals_3 isnan isinf isfinite""",
    "views": """view reshape flatten permute transpose squeeze unsqueeze expand repeat flip roll cat stack split chunk
        unbind split_with_sizes meshgrid.variadic_tensors tril triu clone contiguous
        float half long bool full_like zeros_like ones_like new_ones""",
}
NAMES = [name.replace("F.", "nn.functional.") for names in _GROUPS.values() for name in names.split()]

# These give values and indices, and may break ties as they like. The number is where `dim` is among the arguments.
WITH_TIES = {"sort": 0, "topk": 1, "median": 0, "kthvalue": 1}
