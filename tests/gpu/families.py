"""Where the tests of each family of kernels are, besides its cases and programs."""

from pathlib import Path

TESTS = Path(__file__).parent.parent
FAMILIES = {
    "attention": ["ragged/test_attention.py"],
    "match": ["ragged/test_match*", "ragged/test_topk.py"],
    "maxsim": ["ragged/test_maxsim*"],
    "search": ["ragged/test_search.py", "ragged/test_index.py"],
    "segments": ["ragged/test_segments.py", "ragged/test_editing.py", "ragged/test_within.py"],
    "slices": ["slices", "array/compiling/test_expressions.py"],
    "nn": ["nn/test_accuracy.py", "nn/test_functions.py", "nn/test_lowering.py", "nn/test_transforms.py"],
    "norms": ["nn/test_norms.py", "nn/test_losses.py"],
    "optim": ["optim"],
}


def paths_of(families):
    """With the tests of the layer that kernels are written on."""
    patterns = ["pallas", *(pattern for family in families for pattern in FAMILIES[family])]
    return sorted({path for pattern in patterns for path in TESTS.glob(pattern)})
