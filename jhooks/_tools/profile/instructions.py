"""Reads, from the text of a compiled program, which scopes each instruction belongs to."""

import collections
import re
from collections.abc import Iterator, Set
from typing import NamedTuple

from jhooks._tools.capture.scopes import Whereabouts

_COMPUTATION = re.compile(r"(?:ENTRY )?%([\w.-]+) .*\{")
_INSTRUCTION = re.compile(r" +(?:ROOT )?%([\w.-]+) = .*? ([a-z][\w-]*)\((.*)")
_NAME = re.compile(r'op_name="([^";]*)')
_PRODUCTS = frozenset({"dot", "convolution", "ragged-dot"})
_FREE = frozenset({"parameter", "constant", "broadcast", "bitcast", "tuple", "get-tuple-element"})


class _HloLine(NamedTuple):
    opcode: str
    op_name: str  # Its scopes. One that XLA has added may have none.
    mentions: list[str]  # Its operands, and the computations that it runs.


class Instructions:
    """Those of one program, of which some are `timed`: the profiler has events for them."""

    def __init__(self, text: str, timed: Set[str]) -> None:
        self._by_name: dict[str, _HloLine] = {}
        self._bodies = collections.defaultdict[str, list[str]](list)
        computation = ""
        for line in text.splitlines():
            if found := _COMPUTATION.fullmatch(line):
                computation = found[1]
            elif found := _INSTRUCTION.fullmatch(line):
                name, opcode, rest = found.groups()
                op_name = _NAME.search(rest)
                mentions = re.findall(r"%([\w.-]+)", rest)
                self._by_name[name] = _HloLine(opcode, op_name[1] if op_name else "", mentions)
                self._bodies[computation].append(name)
        # What first reads each instruction, or else runs its computation.
        self._next: dict[str, str] = {}
        for name, instruction in reversed(self._by_name.items()):
            for mention in instruction.mentions:
                self._next[mention] = name
                if body := self._bodies.get(mention):
                    self._next[body[-1]] = name
        # A loop's event spans those of its body. But a CPU runs a small loop as one kernel.
        known = timed & self._by_name.keys()
        self.containers = {name for name in known if not timed.isdisjoint(self._inside(name))}

    def _inside(self, name: str) -> Iterator[str]:
        """The instructions that it runs, at any depth."""
        for mention in self._by_name[name].mentions:
            for inner in self._bodies.get(mention, ()):
                yield inner
                yield from self._inside(inner)

    def whereabouts(self, name: str) -> Whereabouts:
        """A fusion belongs where its product does, or else where most of its operations do."""
        if name not in self._by_name:
            return Whereabouts.of("")
        parts = [self._by_name[inner] for inner in self._inside(name)]
        parts = [part for part in parts if part.op_name and part.opcode not in _FREE]
        parts = [part for part in parts if part.opcode in _PRODUCTS] or parts
        places = [Whereabouts.of(part.op_name) for part in parts]
        # XLA copies cheap operations of the forward pass into the fusions that need them later.
        if any(place.is_backward for place in places):
            places = [place for place in places if place.is_backward or not place.is_differentiated]
        if not places:
            return self._by_own_name(name)
        ((commonest, _),) = collections.Counter(places).most_common(1)
        return commonest

    def _by_own_name(self, name: str) -> Whereabouts:
        """One that XLA has added, such as a copy or a loop's buffer, belongs to what it is for."""
        while True:
            instruction = self._by_name[name]
            where = Whereabouts.of(instruction.op_name)
            # XLA may have given it the name of the jit around it.
            is_placed = bool(where.scopes) or where.is_differentiated
            is_added = not instruction.op_name or (not is_placed and self._only_moves(name))
            if not is_added or name not in self._next:
                return where
            name = self._next[name]

    def _only_moves(self, name: str) -> bool:
        opcodes = {self._by_name[each].opcode for each in (name, *self._inside(name))}
        return opcodes <= {*_FREE, "copy", "fusion"}
