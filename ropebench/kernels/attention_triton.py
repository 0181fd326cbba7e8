"""Causal flash attention with RoPE applied on chip. One kernel serves every variant.

A program owns a block of queries and visits *bands* of keys: those whose distance from the query lies in a range.
Plain attention is one band, which a sliding window or ALiBi's reach cuts short. A two-window method is two bands,
each with its own angles, that share one online softmax. For decoding, the keys are also split among programs.
Any other band, such as a chunk, is one launch that reads each query's first and last key from `Edges`.
"""

import triton
import triton.language as tl

# Finite, so that a row with no visible key yet gives weights of 0 and not NaN.
LOWEST_MAX = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _apply_rope(
    x: tl.tensor,
    pointers: tl.tensor,
    table: tl.tuple,
    rows: tl.tensor,
    valid: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Rotate a (tokens, padded head_dim) tile, loaded from `pointers`, by the given rows of a (cos, sin) table."""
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
    offsets, mask = rows[:, None] * PAIRS + pair[None, :], valid[:, None] & rotated
    cos = tl.load(table[0] + offsets, mask, other=0.0).to(tl.float32)
    sin = tl.load(table[1] + offsets, mask, other=0.0).to(tl.float32)
    if PAIRS < HALF:
        cos = tl.where(rotated, cos, 1.0)
    if RESHAPES:
        a, b = (x.reshape(TOKENS, HALF, 2) if INTERLEAVED else x.reshape(TOKENS, 2, HALF).permute(0, 2, 1)).split()
        joined = tl.join((a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype))
        result = (joined if INTERLEAVED else joined.permute(0, 2, 1)).reshape(TOKENS, 2 * HALF)
    else:
        partner = tl.load(pointers[:, None] + other[None, :], mask, other=0.0)
        result = (x * cos + partner * tl.where((dims < PAIRS)[None, :], -sin, sin)).to(x.dtype)
    return result


@triton.jit
def _load_tile(
    source: tl.tensor,
    strides: tl.tuple,
    where: tl.tuple,
    MASKED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of K or V with zeros past its edges, and pointers to its rows.

    With no strides, `source` is a tensor descriptor, and there are no pointers.
    """
    row, head, start, end = where
    if strides is None:
        tile, pointers = source.load([row, head, start, 0]).reshape(BLOCK_N, BLOCK_D), 0
    else:
        keys, dims = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)[None, :]
        mask = dims < HEAD_DIM
        if MASKED:
            mask = mask & (keys < end - start)[:, None]
        source += row.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
        pointers = source + tl.cast(start, tl.int64) * strides[2] + keys * strides[2]
        tile = tl.load(pointers[:, None] + dims, mask, other=0.0)
    return tile, pointers


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Triton has none that its interpreter can run."""
    return 2 / (1 + tl.exp2(tl.minimum(x * (-2 * LOG2_E), 64.0))) - 1


@triton.jit
def _by_distance(queries: tl.tuple, nearest: tl.tensor, farthest: tl.tensor, first_key: tl.tensor) -> tl.tuple:
    """The bounds of the keys with nearest <= distance < farthest, for all of a block's queries, its first and last."""
    every, first, last = queries
    reach, skip = farthest - 1, nearest - 1
    starts = tl.maximum(every - reach, first_key)
    first_start, last_start = tl.maximum(first - reach, first_key), tl.maximum(last - reach, first_key)
    return starts, first_start, last_start, every - skip, first - skip, last - skip


@triton.jit
def _from_edges(Stops: tl.tensor, Starts: tl.tensor, every: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tuple:
    starts, first_start, last_start = tl.load(Starts + every), tl.load(Starts + first), tl.load(Starts + last)
    return starts, first_start, last_start, tl.load(Stops + every), tl.load(Stops + first), tl.load(Stops + last)


@triton.jit
def _attend_band(
    state: tl.tuple,
    q: tl.tensor,
    band: tl.tuple,
    block: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    softcap: tl.tensor,
    HEAD_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    KEY_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALIBI: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold each query's keys from its start up to its stop into the online softmax. Logits are in base 2.

    The starts and stops never fall, and come with their values for the block's first and last query.
    """
    acc, row_sum, row_max = state
    K, key_table, bounds = band
    starts, first_start, last_start, stops, first_stop, last_stop = bounds
    V, row, key_head, first_query, key_begin, key_end, scale, slope = block
    begin = tl.maximum(first_start, key_begin) // BLOCK_N * BLOCK_N
    end = tl.cdiv(tl.maximum(tl.minimum(last_stop, key_end), begin), BLOCK_N) * BLOCK_N
    # Every query of the block sees every key from clear_begin to clear_end, so those need no mask.
    clear_begin = tl.minimum(tl.cdiv(tl.maximum(last_start, begin), BLOCK_N) * BLOCK_N, end)
    clear_end = tl.minimum(tl.maximum(first_stop, clear_begin) // BLOCK_N * BLOCK_N, end)
    gap = clear_end - clear_begin

    # The inner loop runs over the clear keys, and then over those on both sides of them.
    for MASKED in tl.static_range(2):
        for step in range(begin if MASKED else clear_begin, end - gap if MASKED else clear_end, BLOCK_N):
            start = tl.where(step < clear_begin, step, step + gap) if MASKED else step
            keys = start + tl.arange(0, BLOCK_N)
            where = (row, key_head, start, key_end)
            k, pointers = _load_tile(K, k_strides, where, MASKED, HEAD_DIM, BLOCK_N, q.shape[1])
            if KEY_PAIRS > 0:
                k = _apply_rope(k, pointers, key_table, keys, keys < key_end, KEY_PAIRS, INTERLEAVED)
            qk = tl.dot(q, k.T, input_precision="tf32x3")
            qk_scale = scale
            if softcap is not None:
                qk, qk_scale = _tanh(qk * (scale / (softcap * LOG2_E))), softcap * LOG2_E
            if ALIBI:
                # The penalty's share that is the same for a whole row cancels in the softmax.
                qk, qk_scale = qk * qk_scale + (slope * (keys - first_query))[None, :], 1.0
            if MASKED:
                qk = tl.where((keys[None, :] >= starts[:, None]) & (keys[None, :] < stops[:, None]), qk, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(qk, 1) * qk_scale)
            p = tl.exp2(qk * qk_scale - new_max[:, None])
            alpha = tl.exp2(row_max - new_max)
            row_sum = row_sum * alpha + tl.sum(p, 1)
            v, _pointers = _load_tile(V, v_strides, where, MASKED, V_DIM, BLOCK_N, acc.shape[1])
            acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None], input_precision="tf32x3")
            row_max = new_max
    return acc, row_sum, row_max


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
    LSE: tl.tensor,
    query_table: tl.tuple,
    key_table: tl.tuple,
    far_query_table: tl.tuple,
    far_key_table: tl.tuple,
    FirstReal: tl.tensor,
    Slopes: tl.tensor,
    Reach: tl.tensor,
    Sinks: tl.tensor,
    Edges: tl.tensor,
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
    softcap: tl.tensor,
    GROUP: tl.constexpr,
    PACKED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROTATE_KEYS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """A block's rows are (query, head) pairs of PACKED heads that share a key head, so they share its reads too.

    K, FarK and V are pointers, or tensor descriptors if their strides are None.
    An argument that a variant does not need is None, and the code that uses it is compiled out.
    """
    ALIBI: tl.constexpr = Slopes is not None
    program, packs = tl.program_id(0), heads // PACKED
    first_head, row = program % packs * PACKED, program // packs % batch
    split = program // (packs * batch) % splits
    # The last blocks have the most keys, so they start first.
    first_row = (tl.cdiv(queries * PACKED, BLOCK_M) - 1 - program // (packs * batch * splits)) * BLOCK_M
    rows = first_row + tl.arange(0, BLOCK_M)
    query, head = rows // PACKED, first_head + rows % PACKED
    valid, past = query < queries, keys - queries
    first_query = past + first_row // PACKED
    last_query = tl.minimum(past + (first_row + BLOCK_M - 1) // PACKED, keys - 1)

    first_key, slope = 0, 0.0
    if FirstReal is not None:
        first_key = tl.load(FirstReal + row)
    if ALIBI:
        slope = tl.load(Slopes + first_head) * LOG2_E
        limit = tl.load(Reach + row * heads + first_head)
    key_begin = split * keys_per_split
    key_end = tl.minimum(key_begin + keys_per_split, keys)
    key_head, positions, scale = first_head // GROUP, past + query, scale * LOG2_E
    block = (V, row, key_head, first_query, key_begin, key_end, scale, slope)
    row64, head64, query64 = row.to(tl.int64), head.to(tl.int64), query.to(tl.int64)
    pointers = Q + row64 * q_strides[0] + head64 * q_strides[1] + query64 * q_strides[2]
    dims = tl.arange(0, BLOCK_D)[None, :]
    q = tl.load(pointers[:, None] + dims, valid[:, None] & (dims < HEAD_DIM), other=0.0)
    # Both rotations come first, while the sums take no registers yet.
    near_q, far_q, offset = q, q, row64 * table_stride
    if PAIRS > 0:
        near_q = _apply_rope(q, pointers, _row_of(query_table, offset), positions, valid, PAIRS, INTERLEAVED)
        if FarK is not None:
            tl.debug_barrier()  # Or the compiler holds both tables in registers at once, and spills.
            far_q = _apply_rope(q, pointers, _row_of(far_query_table, offset), positions, valid, PAIRS, INTERLEAVED)

    KEY_PAIRS: tl.constexpr = PAIRS if ROTATE_KEYS else 0
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    row_max = row_sum + LOWEST_MAX
    if Sinks is not None:  # A sink is a key with no value, which the first split has already seen.
        sink = tl.load(Sinks + head) * LOG2_E + slope * (positions - first_query)
        row_max = tl.where(split == 0, tl.maximum(sink, row_max), row_max)
        row_sum = tl.where(split == 0, 1.0, row_sum)
    state = (tl.zeros([BLOCK_M, BLOCK_V], tl.float32), row_sum, row_max)
    tokens = (positions, first_query, last_query)
    if FarK is not None:
        far = (FarK, _row_of(far_key_table, offset), _by_distance(tokens, window, limit, first_key))
        state = _attend_band(
            state,
            far_q,
            far,
            block,
            k_strides,
            v_strides,
            softcap,
            HEAD_DIM,
            V_DIM,
            KEY_PAIRS,
            INTERLEAVED,
            ALIBI,
            BLOCK_N,
        )
        limit = tl.minimum(limit, window)
    if Edges is None:
        bounds = _by_distance(tokens, 0, limit, first_key)
    else:
        Stops = Edges + row64 * 2 * queries
        bounds = _from_edges(
            Stops, Stops + queries, tl.minimum(query, queries - 1), first_query - past, last_query - past
        )
    near = (K, _row_of(key_table, offset), bounds)
    acc, row_sum, row_max = _attend_band(
        state,
        near_q,
        near,
        block,
        k_strides,
        v_strides,
        softcap,
        HEAD_DIM,
        V_DIM,
        KEY_PAIRS,
        INTERLEAVED,
        ALIBI,
        BLOCK_N,
    )

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    target = row64 * out_strides[0] + head64 * out_strides[1] + query64 * out_strides[2]
    if LSE is not None:
        target += split * V_DIM
        tl.store(LSE + target // V_DIM, row_max + tl.log2(row_sum), valid)
    v_dims = tl.arange(0, BLOCK_V)[None, :]
    tl.store(Out + target[:, None] + v_dims, acc * (1 / row_sum)[:, None], valid[:, None] & (v_dims < V_DIM))


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    Parts: tl.tensor,
    LSE: tl.tensor,
    Out: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Average the splits' and launches' results for one (row, head, query), each by its share of the softmax."""
    row, split, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_D)
    parts = row * splits + split
    lse = tl.load(LSE + parts, split < splits, other=-float("inf"))
    mask = (split < splits)[:, None] & (dims < HEAD_DIM)[None, :]
    values = tl.load(Parts + parts[:, None] * HEAD_DIM + dims[None, :], mask, other=0.0)
    shares = tl.exp2(lse - tl.max(lse, 0))
    tl.store(Out + row * HEAD_DIM + dims, tl.sum(values * shares[:, None], 0) / tl.sum(shares, 0), dims < HEAD_DIM)
