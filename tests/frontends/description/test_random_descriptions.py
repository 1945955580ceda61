import random

import numpy as np
import pytest

import fusewright as fw
from tests.support.random_descriptions import random_description
from tests.support.random_graphs import guarded


def check_description(seed):
    """Raises unless the kernel gives what NumPy gave, on arrays that end at a guard page."""
    description, arguments, results, afterwards = random_description(seed)
    choose = random.Random(seed)

    def placed(array):
        if choose.random() < 0.85:
            return guarded(array)
        if choose.random() < 0.5:
            return guarded(array.T).T
        return guarded(np.repeat(array, 2, -1))[..., 1::2]

    arguments = list(map(placed, arguments))
    wanted = [afterwards[x] if isinstance(x, int) else x for x in results]
    out = tuple(placed(np.full_like(x, 77)) for x in wanted) if choose.random() < 0.7 else None
    found = fw.build(description)(*arguments, out=out)
    for k, pair in enumerate(zip([*found, *arguments], [*wanted, *afterwards], strict=True)):
        np.testing.assert_array_equal(*pair, err_msg=f"seed {seed}, array {k}", strict=True)
    for k, result in enumerate(results):
        if isinstance(result, int):
            assert found[k] is arguments[result]


@pytest.mark.parametrize("seed", range(80))
def test_a_random_description_gives_what_numpy_gives(seed):
    check_description(seed)
