"""k-means on the device."""

import cupy
import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.launch import WARP_SIZE, KernelFile, round_up

_KMEANS = KernelFile("fitting/kmeans.cu")


def cluster(points: Array, weights: Array, uniforms: Array) -> tuple[Array, Array]:
    (count, n_points, n_dims), n_clusters = points.shape, uniforms.shape[1]
    centres = cupy.ndarray((count, n_clusters, n_dims), np.float64)
    labels, nearest = (cupy.ndarray(weights.shape, dtype) for dtype in (np.int64, np.float64))
    _KMEANS("cluster")(
        count,
        min(round_up(n_points // 2 + 1, WARP_SIZE), 256),
        *(points, weights, uniforms, centres, labels, nearest, n_points, n_dims, n_clusters),
    )
    return centres, labels
