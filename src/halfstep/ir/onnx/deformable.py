"""TensorRT's deformable attention plugin, as an ONNX function of standard operators that any runtime can run."""

OP = "MultiscaleDeformableAttnPlugin_TRT"

# N batch, S pixels of all levels, M heads, D channels per head, Q queries, L levels, P points.
# value [N, S, M, D], sizes [L, 2], starts [L], locations [N, Q, M, L, P, 2], weights [N, Q, M, L, P] -> [N, Q, M, D]
TEXT = """(value, sizes, starts, locations, weights) => (result) {
    first = Constant <value = int64[1] {0}> ()
    second = Constant <value = int64[1] {1}> ()
    last = Constant <value = int64[1] {-1}> ()
    one = Constant <value = float {1}> ()
    two = Constant <value = float {2}> ()
    always = Constant <value = bool {1}> ()
    sizes64 = Cast <to = 7> (sizes)
    starts64 = Cast <to = 7> (starts)
    levels = Size (starts64)

    value32 = Cast <to = 1> (value)
    value_nmds = Transpose <perm = [0, 2, 3, 1]> (value32)
    nm = Shape <end = 2> (value_nmds)
    d = Shape <start = 3> (value32)
    qp = Shape <start = 1, end = 2> (weights)
    p = Shape <start = 4> (weights)
    pair = Constant <value = int64[1] {2}> ()
    grid_shape = Concat <axis = 0> (last, qp, p, pair)
    weight_shape = Concat <axis = 0> (last, second, qp, p)
    result_shape = Concat <axis = 0> (nm, d, qp)

    locations32 = Cast <to = 1> (locations)
    doubled = Mul (locations32, two)
    grids = Sub (doubled, one)
    grids_lnmqp = Transpose <perm = [3, 0, 2, 1, 4, 5]> (grids)
    weights32 = Cast <to = 1> (weights)
    weights_lnmqp = Transpose <perm = [3, 0, 2, 1, 4]> (weights32)

    sums = Loop (levels, always) <body = each_level (int64 level, bool go) => (bool again, float[?, ?, ?] sum) {
        again = Identity (go)
        hw = Gather (sizes64, level)
        area = ReduceProd (hw)
        offset = Gather (starts64, level)
        begin = Unsqueeze (offset, first)
        end = Add (begin, area)
        pixels = Slice (value_nmds, begin, end, last)
        map_shape = Concat <axis = 0> (last, d, hw)
        image = Reshape (pixels, map_shape)
        level_grid = Gather (grids_lnmqp, level)
        grid = Reshape (level_grid, grid_shape)
        samples = GridSample (image, grid)
        level_weights = Gather (weights_lnmqp, level)
        weight = Reshape (level_weights, weight_shape)
        weighted = Mul (samples, weight)
        sum = ReduceSum <keepdims = 0> (weighted, last)
    }>
    total = ReduceSum <keepdims = 0> (sums, first)
    total_nmdq = Reshape (total, result_shape)
    total_nqmd = Transpose <perm = [0, 3, 1, 2]> (total_nmdq)
    result = CastLike (total_nqmd, value)
}
"""
