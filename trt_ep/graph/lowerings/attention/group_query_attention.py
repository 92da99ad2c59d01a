"""GroupQueryAttention, for a cache that grows and for one that is a buffer longer than its contents.

One graph serves both, as ONNX Runtime's kernel does: the present is as long as the past or as total_sequence_length,
whichever is more, and each row's new keys follow that row's own past. If both pasts are updated in place, the new
keys are written into them instead.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import onnx_ir as ir

from trt_ep.graph.context import ValueContext
from trt_ep.graph.lowerings.attention import kv_cache
from trt_ep.graph.lowerings.attention.dot_product import Attended, DotProduct
from trt_ep.graph.lowerings.heads import (
    Size,
    axis_identity,
    cache_identity,
    count_up,
    cut,
    fixed_size,
    head_size_of,
    join_heads,
    shape_from,
    shared,
    size_of,
    split_heads,
    times,
)
from trt_ep.graph.lowerings.rotary import rotate
from trt_ep.graph.nodes import attribute, is_used, operands
from trt_ep.graph.rewrite import Results, Rules, Unsupported, Writer

rules = Rules()

_INT32 = ir.DataType.INT32
_INT64 = ir.DataType.INT64
_BEFORE_SOFTMAX = 1
_Values = TypeVar("_Values", bound=Sequence[ir.Value | None])


class _Lengths(NamedTuple):
    """Counts of tokens for each row, as [batch, 1, 1, 1]."""

    before: ir.Value
    """The tokens that come before the first query."""
    after: ir.Value
    """All tokens, this step's included."""
    kept: ir.Value
    """The tokens of the past. They exceed `before` in a layer that has no new keys, and reads another's cache."""
    written: ir.Value
    """The new keys."""
    dropped: ir.Value | None
    """The tokens that a window-sized cache has dropped before this step."""


@rules.on("com.microsoft.GroupQueryAttention")
def _group_query_attention(op: Writer, node: ir.Node) -> Results:
    return _Layer(op, node).lower()


class _Layer:
    """Rewrites one GroupQueryAttention. Its constructor raises Unsupported for a form that has no lowering."""

    def __init__(self, op: Writer, node: ir.Node) -> None:
        self._op = op
        self._node = node
        inputs = operands(node, 17)
        query, self._key, self._value, self._past_key, self._past_value, seqlens, total = inputs[:7]
        self._cos, self._sin, self._position_ids, self._bias, self._sink = inputs[7:12]
        is_quantized = attribute(node, "k_quant_type", "NONE") != "NONE"
        self._scales = inputs[12:14] if is_quantized else [None, None]
        self._query_norm, self._key_norm, self._query_lengths = inputs[14:]
        if query is None or seqlens is None or total is None:
            raise Unsupported("it lacks its query, seqlens_k or total_sequence_length")
        self._query = query
        self._seqlens = seqlens
        self._total = total

        self._heads = attribute(node, "num_heads")
        self._kv_heads = attribute(node, "kv_num_heads")
        self._window = attribute(node, "local_window_size", -1)
        self._is_causal = attribute(node, "causal", 1)
        self._evicts = attribute(node, "sliding_window_cache", 0)
        self._gives_scores = any(map(is_used, node.outputs[3:]))
        self._check()

        is_plain = not (self._evicts or self._gives_scores or any(self._scales))
        pasts = (self._past_key, self._past_value)
        self._in_place = is_plain and all(past and ValueContext(past).is_updated_in_place for past in pasts)
        self._new_length = size_of(op, self._key or query, 1)
        self._lengths = self._once("lengths", self._count_tokens)

    def lower(self) -> Results:
        """Writes the layer, and returns its result, its two presents and, if they are read, its scores."""
        op = self._op
        query, key, value, head_size = self._split()
        query = self._normalize(query, self._query_norm, "q")
        key = self._normalize(key, self._key_norm, "k")
        if attribute(self._node, "do_rotary"):
            query = self._rotate(query, head_size, self._query)
            key = self._rotate(key, head_size, self._key)
        product = self._dot_product(query, head_size)
        self._slots = self._count_slots()

        key_scale, value_scale = (self._spread(scale, head_size) for scale in self._scales)
        keys = self._append(self._past_key, kv_cache.encode(op, key, key_scale), head_size)
        values = self._append(self._past_value, kv_cache.encode(op, value, value_scale), head_size)
        decoded_keys = kv_cache.decode(op, keys, key_scale, query.dtype)
        decoded_values = kv_cache.decode(op, values, value_scale, query.dtype)
        attended, visible = self._attend(product, decoded_keys, decoded_values)

        result = join_heads(op, attended.result, times(op, head_size, self._heads))
        results = [result, self._present(keys, head_size), self._present(values, head_size)]
        if self._gives_scores:
            results.append(self._output_scores(attended, visible))
        if self._in_place:
            op.notes.append("its cache is updated in place")
        return results

    def _dot_product(self, query: ir.Value, head_size: Size) -> DotProduct:
        sink = self._sink
        if sink is None and attribute(self._node, "smooth_softmax") == 1:
            sink = self._op.constant([0.0])
        return DotProduct(
            self._op,
            self._node,
            query,
            self._heads,
            self._kv_heads,
            head_size,
            head_size,
            softcap=max(attribute(self._node, "softcap", 0.0), 0.0),
            sink=sink,
            gives_scores=self._gives_scores,
        )

    def _attend(self, product: DotProduct, keys: ir.Value, values: ir.Value) -> tuple[Attended, ir.Value]:
        """Writes the attention over the cache. Returns its results, and the slots that each query sees."""
        # ONNX Runtime's tiled CPU kernel lets the window of a query that is padding move past the row's last key.
        is_tiled = self._query.dtype == ir.DataType.FLOAT and not (
            product.softcap or product.sink or self._gives_scores
        )
        visible, sees_any = self._once(("visible", is_tiled, product.is_fused), lambda: self._visible(is_tiled))
        mask_key = ("mask", visible, self._bias, product.is_fused, product.query.dtype)
        mask = self._once(mask_key, lambda: product.mask(visible, self._bias_by_slot()))

        lengths = None
        if self._in_place and self._skips_unused_slots(product.is_fused):
            (lengths,) = self._once("row lengths", self._row_lengths)
            keys = self._used_slots(keys)
            values = self._used_slots(values)
        elif self._in_place:
            keys = self._filled_part(keys)
            values = self._filled_part(values)
        attended = product.attend(keys, values, mask, lengths=lengths)
        if sees_any is not None:
            attended = attended._replace(result=self._op.Where(sees_any, attended.result, 0))
        return attended, visible

    def _present(self, cache: ir.Value, head_size: Size) -> ir.Value:
        """Returns the cache as the node gives it out."""
        if self._evicts:
            cache = self._evict(cache, head_size)
        if any(self._scales):
            cache = self._op.Cast(cache, to=ir.DataType.INT8)
        return cache

    def _output_scores(self, attended: Attended, visible: ir.Value) -> ir.Value:
        """Returns the node's output_qk, which is either the scores or the weights."""
        op = self._op
        chosen = attended.weights
        if attribute(self._node, "qk_output") == _BEFORE_SOFTMAX:
            chosen = op.Where(visible, attended.scores, 0)
        return op.Slice(chosen, [0], self._total_length(), [3])

    def _check(self) -> None:
        is_quantized = any(attribute(self._node, f"{side}_quant_type", "NONE") != "NONE" for side in "kv")
        if is_quantized and not (all(self._scales) and self._past_key and self._past_key.dtype == ir.DataType.INT8):
            raise Unsupported("its quantized cache is not int8; export the model with a cache of int8 or of floats")
        if self._heads % self._kv_heads:
            raise Unsupported("num_heads is not a multiple of kv_num_heads")
        if self._window == 0 or (self._window > 0 and not self._is_causal):
            raise Unsupported(f"local_window_size={self._window} is not valid for it")
        if self._evicts and (self._window < 0 or self._past_key is None or self._gives_scores):
            raise Unsupported("sliding_window_cache needs a window and a past, and cannot give output_qk")

    def _once(self, what: Hashable, make: Callable[[], _Values]) -> _Values:
        """Returns what `make` gives, or what it gave for an earlier layer with the same lengths and window."""
        new_lengths = (value and axis_identity(value, 1) for value in (self._query, self._key))
        sizes = (*new_lengths, cache_identity(self._past_key, 2))
        settings = (self._window, self._is_causal, self._evicts, self._in_place)
        key = (what, self._seqlens, self._total, self._query_lengths, sizes, settings)
        return shared(self._op, self._node, key, make)

    def _total_length(self) -> ir.Value:
        return self._op.Reshape(self._op.Cast(self._total, to=_INT64), [1])

    def _count_slots(self) -> ir.Value:
        """Returns how many keys each query is compared with, hidden ones included."""
        op = self._op
        if self._past_key is None:
            return self._total_length()
        capacity = size_of(op, self._past_key, 2)
        if self._evicts:
            return op.Add(capacity, self._new_length)
        if not self._in_place:
            return op.Max(capacity, self._total_length())
        # A total that is an input would become a shape tensor, and so end the replay of CUDA graphs.
        if not _follows_from_shapes(self._total):
            return capacity
        return op.Min(capacity, self._total_length())

    def _skips_unused_slots(self, is_fused: bool) -> bool:
        """Returns whether the kernel stops at each row's length, so that what lies beyond need not be cleared."""
        return is_fused and self._op.target.has_key_value_lengths

    def _row_lengths(self) -> list[ir.Value]:
        op = self._op
        return [op.Min(op.Squeeze(self._lengths.after, [1, 2, 3]), op.Cast(self._slots, to=_INT32))]

    def _used_slots(self, cache: ir.Value) -> ir.Value:
        """Returns the slots that the longest row can have filled. TensorRT copies all that its attention is given."""
        return self._op.Slice(cache, [0], self._slots, [2])

    def _filled_part(self, cache: ir.Value) -> ir.Value:
        """Returns the used slots, with zeros after each row's own length."""
        return kv_cache.cleared_from(self._op, self._used_slots(cache), self._lengths.after)

    def _count_tokens(self) -> _Lengths:
        op = self._op
        after = op.Add(op.Reshape(self._seqlens, [-1, 1, 1, 1]), 1)
        if self._query_lengths is None:
            written = op.Cast(self._new_length, to=_INT32)
            asked = op.Cast(size_of(op, self._query, 1), to=_INT32)
        else:
            written = op.Reshape(self._query_lengths, [-1, 1, 1, 1])
            asked = written
        # A first prompt is padded on the right, so its short rows also start at 0.
        before = op.Max(op.Sub(after, asked), 0)
        kept = op.Max(op.Sub(after, written), 0)
        if self._past_key is None:
            before = op.Mul(after, 0)
            kept = before
        dropped = None
        if self._evicts and self._past_key is not None:
            dropped = kv_cache.evicted(op, kept, size_of(op, self._past_key, 2), self._window)
        return _Lengths(before, after, kept, written, dropped)

    def _to_slot(self, position: ir.Value) -> ir.Value:
        """Returns the slot of the cache that holds the token at this position."""
        if self._lengths.dropped is None:
            return position
        return self._op.Sub(position, self._lengths.dropped)

    def _split(self) -> tuple[ir.Value, ir.Value, ir.Value, Size]:
        """Returns the queries, keys and values split into heads, and the size of a head."""
        op = self._op
        counts = (self._heads, self._kv_heads, self._kv_heads)
        known = fixed_size(self._past_key, 3)
        if self._key is None or self._value is None:
            size = head_size_of(op, self._query, sum(counts), known)
            query, key, value = cut(op, split_heads(op, self._query, sum(counts), size), counts, axis=1)
        else:
            size = head_size_of(op, self._query, self._heads, known)
            parts = zip((self._query, self._key, self._value), counts, strict=True)
            query, key, value = (split_heads(op, part, count, size) for part, count in parts)
        return query, key, value, size

    def _normalize(self, x: ir.Value, weight: ir.Value | None, side: str) -> ir.Value:
        if weight is None:
            return x
        epsilon = attribute(self._node, f"{side}_norm_epsilon", attribute(self._node, "qk_norm_epsilon", 1e-6))
        return self._op.RMSNormalization(x, weight, epsilon=epsilon)

    def _rotate(self, x: ir.Value, head_size: Size, source: ir.Value | None) -> ir.Value:
        """Returns queries or keys with their rotary embedding. `source` is the node's input that they come from."""
        op = self._op
        assert self._cos is not None
        assert self._sin is not None
        (positions,) = self._once(("positions", self._position_ids), self._positions)
        if source is not None and axis_identity(source, 1) != axis_identity(self._query, 1):
            positions = op.Slice(positions, [0], self._new_length, [1])
        return rotate(op, x, head_size, self._cos, self._sin, positions, attribute(self._node, "rotary_interleaved", 0))

    def _positions(self) -> list[ir.Value]:
        """Returns the position of each new token, as [batch, length]."""
        op = self._op
        length = size_of(op, self._query, 1)
        steps = count_up(op, length)
        if self._position_ids is None:
            positions = op.Add(op.Squeeze(self._lengths.before, [2, 3]), steps)
            if self._query_lengths is not None:  # Padding could run past the end of the tables.
                positions = op.Min(positions, op.Reshape(self._seqlens, [-1, 1]))
            return [op.Cast(positions, to=_INT64)]
        if self._query_lengths is not None:
            return [self._position_ids]
        # For a first prompt the kernel reads only the first id, and counts on from there.
        counted = op.Add(op.Slice(self._position_ids, [0, 0], [1, 1]), op.Cast(steps, to=_INT64))
        is_first = op.Equal(op.Cast(length, to=_INT32), self._total)
        return [op.Where(is_first, counted, op.Slice(self._position_ids, [0], length, [1]))]

    def _spread(self, scale: ir.Value | None, head_size: Size) -> ir.Value | None:
        """Returns a quantized cache's scale in a shape that broadcasts to the cache."""
        if scale is None or attribute(self._node, "k_quant_type") == "PER_TENSOR":
            return scale
        return self._op.Reshape(scale, shape_from(self._op, 1, self._kv_heads, 1, head_size))

    def _append(self, past: ir.Value | None, new: ir.Value, head_size: Size) -> ir.Value:
        """Returns the cache with each row's new entries after that row's past."""
        op = self._op
        lengths = self._lengths
        if past is not None and self._in_place:
            (offsets,) = self._once("offsets", self._offsets)
            return kv_cache.write_in_place(op, past, new, offsets)
        layout = self._once(
            "appending",
            lambda: kv_cache.appending(op, self._to_slot(lengths.kept), lengths.written, self._new_length, self._slots),
        )
        entries = new if past is None else op.Concat(new, op.cast(past, new.dtype), axis=2)
        return kv_cache.take(op, entries, layout, self._kv_heads, self._slots, head_size)

    def _offsets(self) -> list[ir.Value]:
        return [self._op.Cast(self._op.Squeeze(self._lengths.kept, [1, 2, 3]), to=_INT64)]

    def _evict(self, cache: ir.Value, head_size: Size) -> ir.Value:
        """Returns a window-sized cache without the tokens that this step drops."""
        assert self._past_key is not None
        op = self._op
        after = self._lengths.after
        capacity = size_of(op, self._past_key, 2)

        def layout() -> kv_cache.CacheLayout:
            dropped = kv_cache.evicted(op, after, capacity, self._window)
            return kv_cache.evicting(op, self._to_slot(dropped), self._to_slot(after), capacity)

        return kv_cache.take(op, cache, self._once("evicting", layout), self._kv_heads, capacity, head_size)

    def _visible(self, padding_outruns_window: bool) -> tuple[ir.Value, ir.Value | None]:
        """Returns the slots that each query sees, as [batch, 1, queries, slots], and the queries that see any.

        The second is None if all queries do.
        """
        op = self._op
        slot = count_up(op, self._slots)
        steps = op.Unsqueeze(count_up(op, size_of(op, self._query, 1)), [1])
        own_end = op.Add(self._to_slot(self._lengths.before), op.Add(steps, 1))
        end = self._to_slot(self._lengths.after)
        end = op.Min(own_end, end) if self._is_causal else op.Expand(end, op.Shape(own_end))
        visible = op.Less(slot, end)
        if self._window < 0:
            return visible, None
        if not padding_outruns_window:
            return op.And(visible, op.Greater(slot, op.Sub(end, self._window + 1))), None
        start = op.Sub(own_end, self._window)
        last = op.Sub(end, 1)
        return op.And(visible, op.Not(op.Less(slot, op.Min(start, last)))), op.Less(start, end)

    def _bias_by_slot(self) -> ir.Value | None:
        """Returns the bias with a column for each slot of the cache. The node's own has one for each position."""
        op = self._op
        bias = self._bias
        dropped = self._lengths.dropped
        if bias is None:
            return None
        slot = count_up(op, self._slots)
        last = op.Sub(op.Cast(size_of(op, bias, 3), to=_INT32), 1)
        if dropped is None:
            return op.Gather(bias, op.Min(slot, last), axis=3)
        bias = op.Expand(bias, op.Shape(dropped))
        columns = op.Expand(op.Min(op.Add(slot, dropped), last), shape_from(op, op.Shape(bias, end=3), 1))
        return op.GatherElements(bias, columns, axis=3)


def _follows_from_shapes(value: ir.Value) -> bool:
    """Returns whether the value is computed from shapes and constants alone."""
    node = value.producer()
    if node is None:
        return value.const_value is not None
    return node.op_type == "Shape" or all(map(_follows_from_shapes, filter(None, node.inputs)))
