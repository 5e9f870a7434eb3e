import numpy as np

from sparse_dit.tools.accuracy.comparison import side_by_side


def test_panels_are_dense_sparse_and_a_difference_that_never_wraps():
    dense = np.full((3, 2, 300, 3), 100, np.uint8)
    sparse = np.array([90, 110, 250], np.uint8)[:, None, None, None] * np.ones_like(dense)
    assert side_by_side(dense, sparse)[:, 0, ::300, 0].tolist() == [[100, 90, 40], [100, 110, 40], [100, 250, 252]]
