"""GroupQueryAttention, for a cache that grows and for one that is a buffer longer than its contents.

One graph serves both, as ONNX Runtime's kernel does: the present is as long as the past or as total_sequence_length,
whichever is more, and each row's new keys follow that row's own past. If both pasts have `meta["in_place"]`, the new
keys are written into them instead.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import onnx_ir as ir

from trt_ep.graph.lowerings.attention import kv_cache
from trt_ep.graph.lowerings.attention.dot_product import DotProduct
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

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64
_BEFORE_SOFTMAX = 1
_Values = TypeVar("_Values", bound=Sequence[ir.Value | None])


class _Lengths(NamedTuple):
    """Counts of tokens for each row, as [batch, 1, 1, 1]."""

    before: ir.Value
    """Before the first query."""
    after: ir.Value
    kept: ir.Value
    """Of the past. It is more than `before` for a layer that has no new keys, and reads another layer's cache."""
    written: ir.Value
    dropped: ir.Value | None
    """From a window-sized cache, before this step."""


@rules.on("com.microsoft.GroupQueryAttention")
def _group_query_attention(op: Writer, node: ir.Node) -> Results:
    return _Layer(op, node).lower()


class _Layer:
    def __init__(self, op: Writer, node: ir.Node) -> None:
        self._op, self._node = op, node
        query, self._key, self._value, self._past_key, self._past_value, seqlens, total, *rest = operands(node, 17)
        self._cos, self._sin, self._position_ids, self._bias, self._sink = rest[:5]
        self._scales = rest[5:7] if attribute(node, "k_quant_type", "NONE") != "NONE" else [None, None]
        *self._norm_weights, self._query_lengths = rest[7:]
        if query is None or seqlens is None or total is None:
            raise Unsupported("it lacks its query, seqlens_k or total_sequence_length")
        self._query, self._seqlens, self._total = query, seqlens, total
        self._heads, self._kv_heads = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
        self._window = attribute(node, "local_window_size", -1)
        self._is_causal = attribute(node, "causal", 1)
        self._evicts = attribute(node, "sliding_window_cache", 0)
        self._gives_scores = any(map(is_used, node.outputs[3:]))
        self._check()
        is_plain = not (self._evicts or self._gives_scores or any(self._scales))
        self._in_place = is_plain and all(
            past and past.meta.get("in_place") for past in (self._past_key, self._past_value)
        )
        self._new_length = size_of(op, self._key or query, 1)
        self._lengths = self._once("lengths", self._count_tokens)

    def lower(self) -> Results:
        op, node = self._op, self._node
        query, key, value, head_size = self._split()
        query, key = (self._normalize(*each) for each in zip((query, key), self._norm_weights, "qk", strict=True))
        if attribute(node, "do_rotary"):
            query, key = self._rotate(query, head_size, self._query), self._rotate(key, head_size, self._key)
        key_scale, value_scale = (self._spread(scale, head_size) for scale in self._scales)
        sink = self._sink or (op.constant([0.0]) if attribute(node, "smooth_softmax") == 1 else None)
        softcap = max(attribute(node, "softcap", 0.0), 0.0)
        product = DotProduct(
            op, node, query, self._heads, self._kv_heads, head_size, head_size, softcap, sink, self._gives_scores
        )
        self._slots = self._count_slots(product.is_fused)
        keys = self._append(self._past_key, kv_cache.encode(op, key, key_scale), head_size)
        values = self._append(self._past_value, kv_cache.encode(op, value, value_scale), head_size)
        # Queries that are padding lose their window only on the CPU kernel's tiled path, which these conditions select.
        outrun = self._query.dtype == ir.DataType.FLOAT and not (softcap or sink or self._gives_scores)
        visible, sees_any = self._once(("visible", outrun, product.is_fused), lambda: self._visible(outrun))
        kind = ("mask", visible, self._bias, product.is_fused, query.dtype)
        mask = self._once(kind, lambda: product.mask(visible, self._bias_by_slot()))
        lengths = None
        if not self._in_place:
            seen_keys = kv_cache.decode(op, keys, key_scale, query.dtype)
            seen_values = kv_cache.decode(op, values, value_scale, query.dtype)
        elif self._skips_unused_slots(product.is_fused):
            seen_keys, seen_values = keys, values
            (lengths,) = self._once("row lengths", self._row_lengths)
        else:
            seen_keys, seen_values = self._filled_part(keys), self._filled_part(values)
        result, scores, weights = product.attend(seen_keys, seen_values, mask, lengths=lengths)
        if sees_any is not None:
            result = op.Where(sees_any, result, 0)
        if self._evicts:
            keys, values = self._evict(keys, head_size), self._evict(values, head_size)
        if key_scale is not None:
            keys, values = op.Cast(keys, to=ir.DataType.INT8), op.Cast(values, to=ir.DataType.INT8)
        results = [join_heads(op, result, times(op, head_size, self._heads)), keys, values]
        if self._gives_scores:
            chosen = op.Where(visible, scores, 0) if attribute(node, "qk_output") == _BEFORE_SOFTMAX else weights
            results.append(op.Slice(chosen, [0], self._total_length(), [3]))
        if self._in_place:
            op.notes.append("its cache is updated in place")
        return results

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
        """Layers with the same lengths and window have the same positions, layout and mask."""
        new_lengths = (value and axis_identity(value, 1) for value in (self._query, self._key))
        sizes = (*new_lengths, cache_identity(self._past_key, 2))
        settings = (self._window, self._is_causal, self._evicts, self._in_place)
        key = (what, self._seqlens, self._total, self._query_lengths, sizes, settings)
        return shared(self._op, self._node, key, make)

    def _total_length(self) -> ir.Value:
        return self._op.Reshape(self._op.Cast(self._total, to=_INT64), [1])

    def _count_slots(self, is_fused: bool) -> ir.Value:
        """How many keys each query is compared with, hidden ones included."""
        op = self._op
        if self._past_key is None:
            return self._total_length()
        capacity = size_of(op, self._past_key, 2)
        if self._evicts:
            return op.Add(capacity, self._new_length)
        if not self._in_place:
            return op.Max(capacity, self._total_length())
        # A total that is an input would become a shape tensor, and so end the replay of CUDA graphs.
        if self._skips_unused_slots(is_fused) or not _follows_from_shapes(self._total):
            return capacity
        return op.Min(capacity, self._total_length())

    def _skips_unused_slots(self, is_fused: bool) -> bool:
        """Whether the kernel itself stops at each row's length, so that a token's cost does not follow the capacity."""
        return is_fused and self._op.target.has_key_value_lengths

    def _row_lengths(self) -> list[ir.Value]:
        assert self._past_key is not None
        op = self._op
        capacity = op.Cast(size_of(op, self._past_key, 2), to=_INT32)
        return [op.Min(op.Squeeze(self._lengths.after, [1, 2, 3]), capacity)]

    def _filled_part(self, cache: ir.Value) -> ir.Value:
        """Returns the slots that the longest row can have filled, with zeros after each row's own length."""
        op = self._op
        return kv_cache.cleared_from(op, op.Slice(cache, [0], self._slots, [2]), self._lengths.after)

    def _count_tokens(self) -> _Lengths:
        op = self._op
        after = op.Add(op.Reshape(self._seqlens, [-1, 1, 1, 1]), 1)
        if self._query_lengths is None:
            written = op.Cast(self._new_length, to=_INT32)
            asked = op.Cast(size_of(op, self._query, 1), to=_INT32)
        else:
            written = asked = op.Reshape(self._query_lengths, [-1, 1, 1, 1])
        # A first prompt is padded on the right, so its short rows also start at 0.
        before, kept = (op.Max(op.Sub(after, count), 0) for count in (asked, written))
        if self._past_key is None:
            before = kept = op.Mul(after, 0)
        dropped = None
        if self._evicts and self._past_key is not None:
            dropped = kv_cache.evicted(op, kept, size_of(op, self._past_key, 2), self._window)
        return _Lengths(before, after, kept, written, dropped)

    def _to_slot(self, position: ir.Value) -> ir.Value:
        return position if self._lengths.dropped is None else self._op.Sub(position, self._lengths.dropped)

    def _split(self) -> tuple[ir.Value, ir.Value, ir.Value, Size]:
        op, counts = self._op, (self._heads, self._kv_heads, self._kv_heads)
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
        epsilon = attribute(self._node, f"{side}_norm_epsilon", attribute(self._node, "qk_norm_epsilon", 1e-6))
        return x if weight is None else self._op.RMSNormalization(x, weight, epsilon=epsilon)

    def _rotate(self, x: ir.Value, head_size: Size, source: ir.Value | None) -> ir.Value:
        op = self._op
        assert self._cos is not None
        assert self._sin is not None
        (positions,) = self._once(("positions", self._position_ids), self._positions)
        if source is not None and axis_identity(source, 1) != axis_identity(self._query, 1):
            positions = op.Slice(positions, [0], self._new_length, [1])
        return rotate(op, x, head_size, self._cos, self._sin, positions, attribute(self._node, "rotary_interleaved", 0))

    def _positions(self) -> list[ir.Value]:
        op, length = self._op, size_of(self._op, self._query, 1)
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
        if scale is None or attribute(self._node, "k_quant_type") == "PER_TENSOR":
            return scale
        return self._op.Reshape(scale, shape_from(self._op, 1, self._kv_heads, 1, head_size))

    def _append(self, past: ir.Value | None, new: ir.Value, head_size: Size) -> ir.Value:
        op, lengths = self._op, self._lengths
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
        assert self._past_key is not None
        op, after, capacity = self._op, self._lengths.after, size_of(self._op, self._past_key, 2)

        def layout() -> kv_cache.Layout:
            dropped = kv_cache.evicted(op, after, capacity, self._window)
            return kv_cache.evicting(op, self._to_slot(dropped), self._to_slot(after), capacity)

        return kv_cache.take(op, cache, self._once("evicting", layout), self._kv_heads, capacity, head_size)

    def _visible(self, padding_outruns_window: bool) -> tuple[ir.Value, ir.Value | None]:
        """The slots that each query sees, as [batch, 1, queries, slots], and the queries whose result is not zero."""
        op, slot = self._op, count_up(self._op, self._slots)
        steps = op.Unsqueeze(count_up(op, size_of(op, self._query, 1)), [1])
        own_end = op.Add(self._to_slot(self._lengths.before), op.Add(steps, 1))
        end = self._to_slot(self._lengths.after)
        end = op.Min(own_end, end) if self._is_causal else op.Expand(end, op.Shape(own_end))
        visible = op.Less(slot, end)
        if self._window < 0:
            return visible, None
        if not padding_outruns_window:
            return op.And(visible, op.Greater(slot, op.Sub(end, self._window + 1))), None
        start, last = op.Sub(own_end, self._window), op.Sub(end, 1)
        return op.And(visible, op.Not(op.Less(slot, op.Min(start, last)))), op.Less(start, end)

    def _bias_by_slot(self) -> ir.Value | None:
        """The bias has a column for each position, and the cache may have more slots, or fewer."""
        op, bias, dropped = self._op, self._bias, self._lengths.dropped
        if bias is None:
            return None
        slot, last = count_up(op, self._slots), op.Sub(op.Cast(size_of(op, bias, 3), to=_INT32), 1)
        if dropped is None:
            return op.Gather(bias, op.Min(slot, last), axis=3)
        bias = op.Expand(bias, op.Shape(dropped))
        columns = op.Expand(op.Min(op.Add(slot, dropped), last), shape_from(op, op.Shape(bias, end=3), 1))
        return op.GatherElements(bias, columns, axis=3)


def _follows_from_shapes(value: ir.Value) -> bool:
    if (node := value.producer()) is None:
        return value.const_value is not None
    return node.op_type == "Shape" or all(map(_follows_from_shapes, filter(None, node.inputs)))
