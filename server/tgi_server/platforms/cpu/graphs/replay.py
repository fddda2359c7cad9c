"""A program in the form that kernels/replay.cpp runs."""

import ctypes
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tgi_server.platforms.cpu import native
from tgi_server.platforms.cpu.graphs.placement import Space, place
from tgi_server.platforms.cpu.graphs.program import Arithmetic, Attention, Call, Linear, Lora, Program, Span

_ARITHMETIC, _LINEAR, _ATTENTION, _LORA = range(4)


class Replay:
    def __init__(self, program: Program, max_tokens: int) -> None:
        self._program = program  # it also keeps the weights and the caches alive
        self._placement = placement = place(program)
        self._frames = torch.zeros(max_tokens, placement.sizes[Space.FRAME])
        self._constants = torch.zeros(placement.sizes[Space.CONSTANTS])
        for value, tensor in program.constants.items():
            self._constants[placement.places[value][1] :][: len(tensor)] = tensor
        widest = max((node.reads[0].size for node in program.nodes if isinstance(node, Linear)), default=0)
        self._workspace = native.linear_workspace(max_tokens, widest)
        self._places: dict[tuple[int, ...], native.Places] = {}
        self._arguments: list[Any] = []
        self._stretches: list[Any] = []
        for is_call, group in groupby(program.nodes, lambda node: isinstance(node, Call)):
            nodes = list(group)
            self._stretches += nodes if is_call else [np.array(self._stages(nodes), np.int64)]

    @property
    def inputs(self) -> set[int]:
        """Those that it reads."""
        return {feed.input for feed in self._program.feeds}.union(*self._places)

    def run(self, inputs: Mapping[int, Tensor], tokens: int) -> Tensor:
        """For the first `tokens` of the inputs. The result, [tokens, size], lasts until the next run."""
        frames = self._frames[:tokens]
        for index, axis, span in self._program.feeds:
            self._columns(frames, span).copy_(inputs[index].movedim(axis, 0)[:tokens].reshape(tokens, -1))
        for indices, places in self._places.items():
            places.tables, places.table_starts, places.positions = (inputs[i].data_ptr() for i in indices)
        for stretch in self._stretches:
            if isinstance(stretch, Call):
                outputs = stretch.function([self._columns(frames, span) for span in stretch.reads])
                for span, output in zip(stretch.writes, outputs, strict=True):
                    self._columns(frames, span).copy_(output)
            else:
                native.replay(stretch, frames, self._constants, self._placement.sizes[Space.SCRATCH])
        return self._columns(frames, self._program.result)

    def _columns(self, frames: Tensor, span: Span) -> Tensor:
        return frames.narrow(1, self._placement.of(span)[1], span.size)

    def _stages(self, nodes: Iterable[Any]) -> list[tuple[int, int, int]]:
        """Each is a kind, the address of its arguments, and their count."""
        kernels: dict[type, tuple[int, Callable[[Any], ctypes.Structure]]] = {
            Linear: (_LINEAR, self._linear),
            Attention: (_ATTENTION, self._attention),
            Lora: (_LORA, self._lora),
        }
        stages = []
        for kind, group in groupby(nodes, type):
            if kind is Arithmetic:
                self._arguments.append(table := np.array(list(map(self._instruction, group)), np.int32))
                stages.append((_ARITHMETIC, table.ctypes.data, len(table)))
                continue
            code, describe = kernels[kind]
            for node in group:
                self._arguments.append(describe(node))
                stages.append((code, ctypes.addressof(self._arguments[-1]), 1))
        return stages

    def _instruction(self, node: Arithmetic) -> list[int]:
        spans = (*node.writes, node.reads[0], node.reads[-1])
        return [node.code, node.reads[0].size, *(n for s in spans for n in (*self._placement.of(s), s.step))]

    def _linear(self, node: Linear) -> ctypes.Structure:
        inputs, output = (self._columns(self._frames, span) for span in (*node.reads, *node.writes))
        return native.linear_arguments(inputs, node.panels, node.scales, node.bias, output, self._workspace)

    def _lora(self, node: Lora) -> ctypes.Structure:
        matrices = [self._columns(self._frames, span) for span in (*node.reads, *node.writes)]
        return native.lora_arguments(matrices, node.slots)

    def _attention(self, node: Attention) -> ctypes.Structure:
        spans, head_dim = (*node.reads, *node.writes), node.values.shape[-1]
        heads = [self._columns(self._frames, span).unflatten(1, (-1, head_dim)) for span in spans]
        places = self._places.setdefault(node.places, native.Places())
        return native.attention_arguments(heads, node.keys, node.values, places, *node.settings)
