# mypy: ignore-errors
"""The Triton programs. Their parameters are pointers and compile-time constants, which have no Python types.

The last axis of every tensor is contiguous, and so are a token's heads. Arithmetic is float32.
"""

import triton
import triton.language as tl


@triton.jit
def normalize_heads(source, weights, target, token_stride, eps, SIZE: tl.constexpr, LANES: tl.constexpr):
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lane = tl.arange(0, LANES)
    used = lane < SIZE
    states = tl.load(source + token * token_stride + head * SIZE + lane, used, 0.0).to(tl.float32)
    weight = tl.load(weights + head * SIZE + lane, used, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(states * states, 0) / SIZE + eps)
    tl.store(target + (token * tl.num_programs(1) + head) * SIZE + lane, states * scale * weight, used)


@triton.jit
def rotate_and_store(
    query_key,
    value,
    cos,
    sin,
    queries,
    keys,
    values,
    slots,
    query_key_stride,
    value_stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
):
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lane = tl.arange(0, LANES)
    used = lane < SIZE
    source = query_key + token * query_key_stride + head * SIZE
    own = tl.load(source + lane, used, 0.0).to(tl.float32)
    paired = tl.load(source + (lane + SIZE // 2) % SIZE, used, 0.0).to(tl.float32)
    rotated = own * tl.load(cos + token * SIZE + lane, used, 0.0).to(tl.float32)
    rotated += paired * tl.load(sin + token * SIZE + lane, used, 0.0).to(tl.float32)
    if head < HEADS:
        tl.store(queries + (token * HEADS + head) * SIZE + lane, rotated, used)
    else:
        within = (head - HEADS) * SIZE + lane
        place = tl.load(slots + token) * (KV_HEADS * SIZE) + within
        tl.store(keys + place, rotated, used)
        tl.store(values + place, tl.load(value + token * value_stride + within, used, 0.0), used)


@triton.jit
def attend_decoding(
    queries,
    keys,
    values,
    slots,
    mask,
    target,
    token_stride,
    context,
    scale,
    MASKED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
):
    """Reads keys and values where they lie in the cache, and keeps a running softmax over the tiles."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lane = tl.arange(0, LANES)
    used = lane < SIZE
    query = tl.load(queries + token * token_stride + head * SIZE + lane, used, 0.0).to(tl.float32) * scale
    within = head // (HEADS // KV_HEADS) * SIZE + lane
    highest = tl.full([1], float("-inf"), tl.float32)
    total = tl.zeros([1], tl.float32)
    output = tl.zeros([LANES], tl.float32)
    for first in range(0, context, TILE):
        position = first + tl.arange(0, TILE)
        present = position < context
        slot = tl.load(slots + token * context + position, present, 0)
        places = slot[:, None] * (KV_HEADS * SIZE) + within[None, :]
        wanted = present[:, None] & used[None, :]
        scores = tl.sum(tl.load(keys + places, wanted, 0.0).to(tl.float32) * query[None, :], 1)
        if MASKED:
            scores += tl.load(mask + token * context + position, present, 0.0).to(tl.float32)
        scores = tl.where(present, scores, float("-inf"))
        # A row's first slot is never hidden, so this is finite from the first tile on.
        raised = tl.maximum(highest, tl.max(scores, 0))
        kept, shares = tl.exp(highest - raised), tl.exp(scores - raised)
        weighted = tl.load(values + places, wanted, 0.0).to(tl.float32) * shares[:, None]
        output = output * kept + tl.sum(weighted, 0)
        total = total * kept + tl.sum(shares, 0)
        highest = raised
    tl.store(target + (token * HEADS + head) * SIZE + lane, output / total, used)


@triton.jit
def localize_experts(ids, target, count, start, stop, NO_EXPERT: tl.constexpr, TILE: tl.constexpr):
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    expert = tl.load(ids + index, index < count, NO_EXPERT)
    local = tl.where((expert >= start) & (expert < stop), expert - start, NO_EXPERT)
    tl.store(target + index, local, index < count)
