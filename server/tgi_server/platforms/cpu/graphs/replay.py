"""Plans the memory of a recorded program, encodes it for kernels/replay.cpp, and runs it."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tgi_server.platforms.cpu import native
from tgi_server.platforms.cpu.graphs.program import (
    Arithmetic,
    Attention,
    GroupedLinear,
    Linear,
    Lora,
    Program,
    Span,
    TorchCall,
)

_CACHE_LINE_FLOATS = 16
_ARITHMETIC, _LINEAR, _ATTENTION, _LORA, _GROUPED_LINEAR = range(5)  # as Kind in kernels/replay.cpp


class MemorySpace(IntEnum):
    """The memory areas in which values are stored. The numbers match kernels/replay.cpp."""

    FRAME = 0  # one per token, for values that a kernel uses or that live across one
    SCRATCH = 1  # one per thread, so values that live only between two kernels stay in the CPU cache
    CONSTANTS = 2


class MemoryPlan(NamedTuple):
    """The location of every value, and the size of each memory space in floats."""

    locations: dict[int, tuple[MemorySpace, int]]  # each value's space and offset
    sizes: dict[MemorySpace, int]

    def locate(self, span: Span) -> tuple[MemorySpace, int]:
        space, offset = self.locations[span.value]
        return space, offset + span.start


def plan_memory(program: Program) -> MemoryPlan:
    """Assigns each value a location, reusing the locations of values that are no longer read."""
    spans_by_node = [
        [binding.span for binding in program.bindings],
        *((*node.reads, *node.writes) for node in program.nodes),
        [program.result],
    ]
    is_kernel = [True, *(not isinstance(node, Arithmetic) for node in program.nodes), True]
    kernels_before = list(accumulate(is_kernel, initial=0))
    last_use = {span.value: index for index, spans in enumerate(spans_by_node) for span in spans}

    plan = MemoryPlan({}, dict.fromkeys(MemorySpace, 0))
    free: dict[tuple[MemorySpace, int], list[int]] = defaultdict(list)
    for index, spans in enumerate(spans_by_node):
        sizes = {
            span.value: -(-program.sizes[span.value] // _CACHE_LINE_FLOATS) * _CACHE_LINE_FLOATS
            for span in spans
        }
        for value, size in sizes.items():
            if value in plan.locations:
                continue
            crosses_kernel = kernels_before[last_use[value] + 1] > kernels_before[index]
            space = MemorySpace.FRAME if crosses_kernel else MemorySpace.SCRATCH
            space = MemorySpace.CONSTANTS if value in program.constants else space
            if not free[space, size]:
                free[space, size].append(plan.sizes[space])
                plan.sizes[space] += size
            plan.locations[value] = space, free[space, size].pop()
        for value, size in sizes.items():
            if last_use[value] == index and value not in program.constants:
                space, offset = plan.locations[value]
                free[space, size].append(offset)
    # A frame is an odd number of cache lines long, or the rows of a tile would map to one cache set.
    plan.sizes[MemorySpace.FRAME] |= _CACHE_LINE_FLOATS
    return plan


class Replay:
    """A program with its buffers, ready to run on up to `max_tokens` tokens.

    Consecutive native operations form a segment, which is one call into C++. Operators without a kernel run
    in torch between the segments.
    """

    def __init__(self, program: Program, max_tokens: int) -> None:
        self._program = program  # this reference also keeps the weights and the KV caches alive
        self._memory_plan = plan = plan_memory(program)
        self._frames = torch.zeros(max_tokens, plan.sizes[MemorySpace.FRAME])
        self._constants = torch.zeros(plan.sizes[MemorySpace.CONSTANTS])
        for value, tensor in program.constants.items():
            self._constants[plan.locations[value][1] :][: len(tensor)] = tensor
        self._linears: list[ctypes.Structure] = []
        self._metadata: dict[tuple[int, ...], native.PagedMetadata] = {}
        self._arguments: list[Any] = []  # keeps alive the structures that the stages point to
        self._segments: list[Any] = []
        for is_call, group in groupby(program.nodes, lambda node: isinstance(node, TorchCall)):
            nodes = list(group)
            self._segments += nodes if is_call else [np.array(self._encode_segment(nodes), np.int64)]
        self._workspace = native.share_workspace(self._linears, max_tokens)

    @property
    def inputs(self) -> set[int]:
        """The indices of the inputs that the program reads."""
        return {binding.input for binding in self._program.bindings}.union(*self._metadata)

    def run(self, inputs: Mapping[int, Tensor], tokens: int) -> Tensor:
        """Runs on the first `tokens` tokens. The result, [tokens, size], is valid until the next run."""
        frames = self._frames[:tokens]
        for index, axis, span in self._program.bindings:
            self._columns(frames, span).copy_(inputs[index].movedim(axis, 0)[:tokens].reshape(tokens, -1))
        for indices, metadata in self._metadata.items():
            pointers = (inputs[index].data_ptr() for index in indices)
            metadata.block_table, metadata.table_starts, metadata.positions = pointers
        for segment in self._segments:
            if isinstance(segment, TorchCall):
                outputs = segment.function([self._columns(frames, span) for span in segment.reads])
                for span, output in zip(segment.writes, outputs, strict=True):
                    self._columns(frames, span).copy_(output)
            else:
                native.replay(segment, frames, self._constants, self._memory_plan.sizes[MemorySpace.SCRATCH])
        return self._columns(frames, self._program.result)

    def _columns(self, frames: Tensor, span: Span) -> Tensor:
        return frames.narrow(1, self._memory_plan.locate(span)[1], span.size)

    def _encode_segment(self, nodes: Iterable[Any]) -> list[tuple[int, int, int]]:
        """Encodes a segment. Each stage is a kind, the address of its arguments, and their count."""
        kernels: dict[type, tuple[int, Callable[[Any], ctypes.Structure]]] = {
            Linear: (_LINEAR, self._encode_linear),
            Attention: (_ATTENTION, self._encode_attention),
            Lora: (_LORA, self._encode_lora),
            GroupedLinear: (_GROUPED_LINEAR, self._encode_grouped_linear),
        }
        stages = []
        for kind, group in groupby(nodes, type):
            if kind is Arithmetic:
                self._arguments.append(table := np.array(list(map(self._encode_arithmetic, group)), np.int32))
                stages.append((_ARITHMETIC, table.ctypes.data, len(table)))
                continue
            code, encode = kernels[kind]
            for node in group:
                self._arguments.append(encode(node))
                stages.append((code, ctypes.addressof(self._arguments[-1]), 1))
        return stages

    def _encode_arithmetic(self, node: Arithmetic) -> list[int]:
        spans = (*node.writes, node.reads[0], node.reads[-1])
        return [
            node.code,
            node.reads[0].size,
            node.writes[0].size,
            *(n for s in spans for n in (*self._memory_plan.locate(s), s.step)),
        ]

    def _encode_linear(self, node: Linear) -> ctypes.Structure:
        inputs, output = (self._columns(self._frames, span) for span in (*node.reads, *node.writes))
        self._linears.append(native.linear_arguments(inputs, node.weights, output))
        return self._linears[-1]

    def _encode_grouped_linear(self, node: GroupedLinear) -> ctypes.Structure:
        matrices = [self._columns(self._frames, span) for span in (*node.reads, *node.writes)]
        return native.grouped_linear_arguments(matrices, node.weights, node.inputs)

    def _encode_lora(self, node: Lora) -> ctypes.Structure:
        matrices = [self._columns(self._frames, span) for span in (*node.reads, *node.writes)]
        return native.lora_arguments(matrices, node.slots)

    def _encode_attention(self, node: Attention) -> ctypes.Structure:
        spans = zip((*node.reads, *node.writes), node.head_dims, strict=True)
        heads = [self._columns(self._frames, span).unflatten(1, (-1, head_dim)) for span, head_dim in spans]
        metadata = self._metadata.setdefault(node.metadata_inputs, native.PagedMetadata())
        return native.attention_arguments(heads, node.keys, node.values, metadata, *node.settings)
