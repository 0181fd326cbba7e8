"""Causal flash attention with RoPE applied on chip. One kernel serves every variant.

A program owns a block of queries and visits *bands* of keys: those whose distance from the query lies in a range.
Plain attention is one band, which a sliding window or ALiBi's reach cuts short. A two-window method is two bands,
each with its own angles, that share one running softmax. For decoding, the keys are also split among programs.
"""

import triton
import triton.language as tl

# Finite, so that a row with no visible key yet gives weights of 0 and not NaN.
NO_PEAK = tl.constexpr(-1e30)


@triton.jit
def _turn(
    x: tl.tensor,
    origins: tl.tensor,
    table: tl.tuple,
    rows: tl.tensor,
    live: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Rotate a (tokens, padded head_dim) tile, loaded from `origins`, by the given rows of a (cos, sin) table."""
    TOKENS: tl.constexpr = x.shape[0]
    HALF: tl.constexpr = x.shape[1] // 2
    # A reshape finds each dimension's partner, unless the halves are not those of the tile. Then it is loaded again.
    RESHAPES: tl.constexpr = INTERLEAVED or PAIRS == HALF
    if RESHAPES:
        pair = tl.arange(0, HALF)
        rotated = (pair < PAIRS)[None, :]
    else:
        dims = tl.arange(0, 2 * HALF)
        RUN: tl.constexpr = min(PAIRS & -PAIRS, 8)  # Told of these aligned runs, the compiler loads each at once.
        pair = tl.max_contiguous(tl.multiple_of(dims % PAIRS, RUN), RUN)
        other = tl.max_contiguous(tl.multiple_of((dims + PAIRS) % (2 * PAIRS), RUN), RUN)
        rotated = (dims < 2 * PAIRS)[None, :]
    offsets, mask = rows[:, None] * PAIRS + pair[None, :], live[:, None] & rotated
    cos = tl.load(table[0] + offsets, mask, other=0.0).to(tl.float32)
    sin = tl.load(table[1] + offsets, mask, other=0.0).to(tl.float32)
    if PAIRS < HALF:
        cos = tl.where(rotated, cos, 1.0)
    if RESHAPES:
        a, b = (x.reshape(TOKENS, HALF, 2) if INTERLEAVED else x.reshape(TOKENS, 2, HALF).permute(0, 2, 1)).split()
        turned = tl.join((a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype))
        result = (turned if INTERLEAVED else turned.permute(0, 2, 1)).reshape(TOKENS, 2 * HALF)
    else:
        partner = tl.load(origins[:, None] + other[None, :], mask, other=0.0)
        result = (x * cos + partner * tl.where((dims < PAIRS)[None, :], -sin, sin)).to(x.dtype)
    return result


@triton.jit
def _fetch(
    source: tl.tensor,
    strides: tl.tuple,
    where: tl.tuple,
    MASKED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of K or V with zeros past its edges, and pointers to its rows.

    With no strides, `source` is a tensor descriptor, and there are no pointers.
    """
    row, head, start, end = where
    if strides is None:
        tile, origins = source.load([row, head, start, 0]).reshape(BLOCK_KEYS, BLOCK_DIM), 0
    else:
        keys, dims = tl.arange(0, BLOCK_KEYS), tl.arange(0, BLOCK_DIM)[None, :]
        mask = dims < HEAD_DIM
        if MASKED:
            mask = mask & (keys < end - start)[:, None]
        source += row.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
        origins = source + tl.cast(start, tl.int64) * strides[2] + keys * strides[2]
        tile = tl.load(origins[:, None] + dims, mask, other=0.0)
    return tile, origins


@triton.jit
def _visit(
    state: tl.tuple,
    q: tl.tensor,
    band: tl.tuple,
    block: tl.tuple,
    span: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    MASKED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ALIBI: tl.constexpr,
    KEY_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The inner loop: fold keys begin..end, less a gap, into the running softmax. Logits are in base 2."""
    weighted, total, peak = state
    begin, end, gap_begin, gap = span
    K, key_table, nearest, farthest = band
    V, row, key_head, positions, first_query, _last_query, first_key, _key_begin, key_end, scale, slope = block
    for step in range(begin, end - gap, BLOCK_KEYS):
        start = tl.where(step < gap_begin, step, step + gap) if MASKED else step
        keys = start + tl.arange(0, BLOCK_KEYS)
        where = (row, key_head, start, key_end)
        k, origins = _fetch(K, k_strides, where, MASKED, HEAD_DIM, BLOCK_KEYS, q.shape[1])
        if KEY_PAIRS > 0:
            k = _turn(k, origins, key_table, keys, keys < key_end, KEY_PAIRS, INTERLEAVED)
        logits = tl.dot(q, k.T, input_precision="tf32x3")
        if ALIBI:
            # The penalty's share that is the same for a whole row cancels in the softmax.
            logits = logits * scale + (slope * (keys - first_query))[None, :]
        if MASKED:
            lowest = tl.maximum(positions - farthest + 1, first_key)
            visible = (keys[None, :] >= lowest[:, None]) & (keys[None, :] <= (positions - nearest)[:, None])
            logits = tl.where(visible, logits, -float("inf"))
        pending = 1.0 if ALIBI else scale
        new_peak = tl.maximum(peak, tl.max(logits, 1) * pending)
        weights = tl.exp2(logits * pending - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1)
        v, _origins = _fetch(V, v_strides, where, MASKED, HEAD_DIM, BLOCK_KEYS, q.shape[1])
        weighted = tl.dot(weights.to(v.dtype), v, weighted * shrink[:, None], input_precision="tf32x3")
        peak = new_peak
    return weighted, total, peak


@triton.jit
def _band(
    state: tl.tuple,
    q: tl.tensor,
    band: tl.tuple,
    block: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    HEAD_DIM: tl.constexpr,
    KEY_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALIBI: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Visit the keys with nearest <= distance < farthest."""
    _K, _key_table, nearest, farthest = band
    _V, _row, _head, _positions, first_query, last_query, first_key, key_begin, key_end, _scale, _slope = block
    begin = tl.maximum(tl.maximum(first_query - farthest + 1, first_key), key_begin) // BLOCK_KEYS * BLOCK_KEYS
    end = tl.cdiv(tl.maximum(tl.minimum(last_query - nearest + 1, key_end), begin), BLOCK_KEYS) * BLOCK_KEYS
    # Every query of the block sees every key from clear_begin to clear_end, so those need no mask.
    clear_begin = tl.cdiv(tl.maximum(tl.maximum(last_query - farthest + 1, first_key), begin), BLOCK_KEYS)
    clear_begin = tl.minimum(clear_begin * BLOCK_KEYS, end)
    clear_end = tl.minimum(tl.maximum(first_query - nearest + 1, clear_begin) // BLOCK_KEYS * BLOCK_KEYS, end)

    clear, edges = (clear_begin, clear_end, 0, 0), (begin, end, clear_begin, clear_end - clear_begin)
    for MASKED in tl.static_range(2):
        span = edges if MASKED else clear
        state = _visit(
            state,
            q,
            band,
            block,
            span,
            k_strides,
            v_strides,
            MASKED,
            HEAD_DIM,
            ALIBI,
            KEY_PAIRS,
            INTERLEAVED,
            BLOCK_KEYS,
        )
    return state


@triton.jit
def _row_of(table: tl.tuple, offset: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return table[0] + offset, table[1] + offset


@triton.jit(do_not_specialize=["batch", "heads", "queries", "keys", "window", "limit", "splits", "keys_per_split"])
def attention_kernel(
    Q: tl.tensor,
    K: tl.tensor,
    FarK: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    LogTotal: tl.tensor,
    near_table: tl.tuple,
    far_query_table: tl.tuple,
    far_key_table: tl.tuple,
    FirstReal: tl.tensor,
    Slopes: tl.tensor,
    Reach: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    out_strides: tl.tuple,
    table_stride: tl.tensor,
    batch: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    window: tl.tensor,
    limit: tl.tensor,
    splits: tl.tensor,
    keys_per_split: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    PACKED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROTATE_KEYS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A block's rows are (query, head) pairs of PACKED heads that share a key head, so they share its reads too.

    K, FarK and V are pointers, or tensor descriptors if their strides are None.
    An argument that a variant does not need is None, and the code that uses it is compiled out.
    """
    LOG2_E: tl.constexpr = 1.4426950408889634
    ALIBI: tl.constexpr = Slopes is not None
    program, packs = tl.program_id(0), heads // PACKED
    first_head, row = program % packs * PACKED, program // packs % batch
    split = program // (packs * batch) % splits
    # The last blocks have the most keys, so they start first.
    first_row = (tl.cdiv(queries * PACKED, BLOCK_ROWS) - 1 - program // (packs * batch * splits)) * BLOCK_ROWS
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    query, head = rows // PACKED, first_head + rows % PACKED
    live, past = query < queries, keys - queries
    first_query = past + first_row // PACKED
    last_query = tl.minimum(past + (first_row + BLOCK_ROWS - 1) // PACKED, keys - 1)

    first_key, slope = 0, 0.0
    if FirstReal is not None:
        first_key = tl.load(FirstReal + row)
    if ALIBI:
        slope = tl.load(Slopes + first_head) * LOG2_E
        limit = tl.load(Reach + row * heads + first_head)
    key_begin = split * keys_per_split
    key_end = tl.minimum(key_begin + keys_per_split, keys)
    key_head, positions, scale = first_head // GROUP, past + query, scale * LOG2_E
    block = (V, row, key_head, positions, first_query, last_query, first_key, key_begin, key_end, scale, slope)
    row64, head64, query64 = row.to(tl.int64), head.to(tl.int64), query.to(tl.int64)
    origins = Q + row64 * q_strides[0] + head64 * q_strides[1] + query64 * q_strides[2]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    q = tl.load(origins[:, None] + dims, live[:, None] & (dims < HEAD_DIM), other=0.0)
    # Both rotations come first, while the sums take no registers yet.
    near_q, far_q, offset = q, q, row64 * table_stride
    if PAIRS > 0:
        near_q = _turn(q, origins, _row_of(near_table, offset), positions, live, PAIRS, INTERLEAVED)
        if FarK is not None:
            tl.debug_barrier()  # Or the compiler holds both tables in registers at once, and spills.
            far_q = _turn(q, origins, _row_of(far_query_table, offset), positions, live, PAIRS, INTERLEAVED)

    KEY_PAIRS: tl.constexpr = PAIRS if ROTATE_KEYS else 0
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    state = (tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32), total, total + NO_PEAK)
    if FarK is not None:
        far = (FarK, _row_of(far_key_table, offset), window, limit)
        state = _band(
            state, far_q, far, block, k_strides, v_strides, HEAD_DIM, KEY_PAIRS, INTERLEAVED, ALIBI, BLOCK_KEYS
        )
        limit = tl.minimum(limit, window)
    near = (K, _row_of(near_table, offset), 0, limit)
    state = _band(state, near_q, near, block, k_strides, v_strides, HEAD_DIM, KEY_PAIRS, INTERLEAVED, ALIBI, BLOCK_KEYS)
    weighted, total, peak = state

    total = tl.where(total == 0, 1.0, total)
    target = row64 * out_strides[0] + head64 * out_strides[1] + query64 * out_strides[2]
    if LogTotal is not None:
        target += split * HEAD_DIM
        tl.store(LogTotal + target // HEAD_DIM, peak + tl.log2(total), live)
    tl.store(Out + target[:, None] + dims, weighted * (1 / total)[:, None], live[:, None] & (dims < HEAD_DIM))


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    Parts: tl.tensor,
    LogTotal: tl.tensor,
    Out: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Average the splits' results for one (row, head, query), each by its share of the softmax."""
    row, split, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    parts = row * splits + split
    log_total = tl.load(LogTotal + parts, split < splits, other=-float("inf"))
    mask = (split < splits)[:, None] & (dims < HEAD_DIM)[None, :]
    values = tl.load(Parts + parts[:, None] * HEAD_DIM + dims[None, :], mask, other=0.0)
    shares = tl.exp2(log_total - tl.max(log_total, 0))
    tl.store(Out + row * HEAD_DIM + dims, tl.sum(values * shares[:, None], 0) / tl.sum(shares, 0), dims < HEAD_DIM)
