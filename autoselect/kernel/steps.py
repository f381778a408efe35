"""Triton's functions, by what they do to a site's value."""

# Their result holds values of their first argument. The first kind leaves each in its row.
KEEPS_ROWS = ("broadcast_to", "expand_dims", "multiple_of", "max_contiguous", "max_constancy")
MOVES = (
    *("trans", "permute", "reshape", "view", "ravel", "flip", "split", "squeeze", "unsqueeze"),
    *("gather", "extract_slice", "get_element", "advance", "make_block_ptr"),
    *("make_tensor_descriptor", "constexpr"),
)
CHOICES = ("minimum", "min", "clamp", "abs", "cat", "join", "interleave", "insert_slice")
EXPONENTIALS = ("exp", "exp2", "fast_expf")
SMOOTH = ("sigmoid", "tanh", "erf", "expm1", "atan", "sinh", "cosh", "softmax")
LOGS_AND_ROOTS = ("log", "log2", "log10", "log1p", "fast_logf", "sqrt", "sqrt_rn", "rsqrt", "pow")
DIVISIONS = ("fdiv", "div_rn", "fast_dividef")
STORES = ("store", "atomic_add", "atomic_max", "atomic_min", "atomic_xchg")
COUNTS = ("arange", "program_id", "num_programs", "cdiv", "range", "static_range")
