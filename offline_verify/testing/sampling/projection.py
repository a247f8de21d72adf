"""The distance from many points to one polytope, by a dual active-set method run on all of them at once.

This is Goldfarb and Idnani's method (1983) for an identity Hessian. Each point starts where it is and takes
on its most violated face, letting go of any face whose multiplier reaches zero on the way. It ends at the
nearest point after finitely many steps, and faces that repeat or depend on others do no harm.
"""

from __future__ import annotations

import numpy as np

from lapproof.errors import InputError
from lapproof.offline_verify.spec.network import Array, Indices

_PARALLEL = 1e-16  # a normal whose squared distance from the span of the active ones is less lies in it
_TOLERANCE = 1e-11  # of a point's largest distance from any face
_BATCH_NUMBERS = 200_000


def distances_outside(normals: Array, excess: Array) -> Array:
    """Each point's distance from the polytope, which it lies outside.

    `normals` has a unit row for each face, and `excess[p, f]` is how far point p is beyond face f.
    """
    faces, dimensions = normals.shape
    rows = max(_BATCH_NUMBERS // max(faces, min(faces, dimensions) ** 2), 16)
    batches = (_project(normals, excess[start : start + rows]) for start in range(0, len(excess), rows))
    return np.concatenate([np.empty(0), *batches])


def _project(normals: Array, excess: Array) -> Array:
    faces = len(normals)
    padded = np.vstack([normals, np.zeros(normals.shape[1])])  # face number `faces` marks a free slot
    gram = padded @ padded.T
    result, point = np.empty(len(excess)), np.arange(len(excess))
    scale = np.abs(excess).max(axis=1)
    excess = excess / scale[:, None]
    moved = np.zeros((len(point), normals.shape[1]))
    active, weights = np.empty((len(point), 0), np.intp), np.empty((len(point), 0))
    joining, joining_weight = excess.argmax(axis=1), np.zeros(len(point))
    beyond = excess.max(axis=1)  # how far each point still is beyond the face that is joining
    for _ in range(20 * faces + 100):
        row, free = np.arange(len(point)), active == faces
        if not free.any(axis=1).all():
            active = np.column_stack([active, np.full(len(point), faces)])
            weights = np.column_stack([weights, np.zeros(len(point))])
        shift, direction = _step_direction(padded, gram, active, joining)
        length = np.einsum("pd,pd->p", direction, direction)
        to_face = np.divide(beyond, length, out=np.full(len(point), np.inf), where=length > _PARALLEL)
        to_zero = np.divide(weights, shift, out=np.full(shift.shape, np.inf), where=shift > 1e-12)
        leaving = to_zero.argmin(axis=1)
        step = np.minimum(to_face, to_zero[row, leaving])
        if np.isinf(step).any():
            raise InputError("the polytope is empty: its rows contradict each other. Check their signs.")
        moved += step[:, None] * direction
        weights = np.maximum(weights - step[:, None] * shift, 0)
        joining_weight = joining_weight + step
        joined = to_face <= step
        slot = np.where(joined, (active == faces).argmax(axis=1), leaving)
        active[row, slot] = np.where(joined, joining, faces)
        weights[row, slot] = joined * joining_weight
        left = excess - moved @ normals.T
        joining = np.where(joined, left.argmax(axis=1), joining)
        joining_weight = ~joined * joining_weight
        beyond = left[row, joining]
        done = joined & (beyond <= _TOLERANCE * (1 + np.abs(moved).sum(axis=1)))
        result[point[done]] = np.linalg.norm(moved[done], axis=1)
        if done.all():
            return np.asarray(result * scale)
        point, excess, moved, active, weights, joining, joining_weight, beyond = (
            array[~done] for array in (point, excess, moved, active, weights, joining, joining_weight, beyond)
        )
    raise InputError(
        "the polytope's faces are too nearly parallel to measure from. Remove those that repeat."
    )


def _step_direction(padded: Array, gram: Array, active: Indices, joining: Indices) -> tuple[Array, Array]:
    """The joining normal as a combination of the active ones, and the part of it that they leave over."""
    free = len(padded) - 1
    shift, direction = np.zeros(active.shape), padded[joining]
    width = int(np.flatnonzero((active != free).any(axis=0)).max(initial=-1)) + 1  # of the slots in use
    if width:
        used, slots = active[:, :width], np.arange(width)
        matrix = gram[used[:, :, None], used[:, None, :]]
        matrix[:, slots, slots] = 1
        shift[:, :width] = np.linalg.solve(matrix, gram[used, joining[:, None]][..., None])[..., 0]
        direction = direction - np.einsum("ps,psd->pd", shift[:, :width], padded[used])
    return shift, direction
