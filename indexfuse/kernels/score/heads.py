"""Adding up a score's heads, in one order that no kernel, tile or Triton release can change.

An MMA leaves each key's dot products with four lanes: lane t has heads 2t and 2t + 1 of every 8.
Each lane adds its own in a chain of FMAs, and then the four shares are added. Four heads fill two lanes.
"""

import triton
import triton.language as tl

from indexfuse.kernels.common.launch import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def _by_lane(columns, HEADS: tl.constexpr):
    KEYS: tl.constexpr = columns.shape[0]
    ROWS: tl.constexpr = columns.shape[1] // HEADS
    LANES: tl.constexpr = 2 if HEADS == 4 else 4
    pairs = tl.reshape(columns, (KEYS, ROWS, HEADS // (2 * LANES), LANES, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), (KEYS, ROWS, LANES, HEADS // LANES))


@triton.jit
def _halves(values):
    SIZE: tl.constexpr = values.shape[3]
    if SIZE > 2:
        values = tl.reshape(values, (values.shape[0], values.shape[1], 4, SIZE // 2, 2))
    return tl.split(values)


@triton.jit
def _chain(values, weights, total):
    if len(values.shape) == 4:
        even_values, odd_values = _halves(values)
        even_weights, odd_weights = _halves(weights)
        result = _chain(odd_values, odd_weights, _chain(even_values, even_weights, total))
    elif total is None:
        result = values * weights
    else:
        result = tl.fma(values, weights, total)
    return result


@triton.jit
def lane_shares(dots, half_weights, HEADS: tl.constexpr):
    """[keys, rows, lanes] shares of the scores, from [keys, rows * HEADS] dots and half of each weight."""
    # x + |x| is exactly 2 relu(x). Unlike a maximum, it runs at full rate and keeps NaN.
    doubled, weights = tl.broadcast(dots + tl.abs(dots), half_weights[None, :])
    if _INTERPRETED:
        shares = tl.sum(_by_lane(doubled * weights, HEADS), axis=3)
    else:
        shares = _chain(_by_lane(doubled, HEADS), _by_lane(weights, HEADS), None)
    return shares


@triton.jit
def add_shares(shares):
    if shares.shape[2] == 4:
        shares = tl.sum(tl.reshape(shares, (shares.shape[0], shares.shape[1], 2, 2)), axis=2)
    return tl.sum(shares, axis=2)
