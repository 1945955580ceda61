"""Turns a program into what the host does: launches, library calls, checks and control flow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fusewright.graph.callees.external import ExternalCall
from fusewright.graph.index import Size
from fusewright.graph.signature import Signature
from fusewright.kernel.ir import BindStep, Buffer, IfStep, Invocation, LoopStep
from fusewright.llvm.builder import Module
from fusewright.schedule.matrices import Matrices
from fusewright.targets.cuda.codegen.abi import (
    Action,
    Address,
    Check,
    HostBind,
    HostCall,
    HostIf,
    HostLoop,
    Launches,
    Multiplication,
    View,
)
from fusewright.targets.cuda.codegen.program import Emitter, Geometry
from fusewright.targets.cuda.schedule.model import (
    HostedNest,
    LibraryProduct,
    Part,
    ScheduledProgram,
)
from fusewright.targets.cuda.schedule.nests import checks_of


def emit_launches(
    scheduled: ScheduledProgram, signature: Signature, geometry: Geometry, name: str
) -> tuple[Module, Launches]:
    """A kernel for each phase of the program."""
    emitter = Emitter(scheduled, signature, geometry)
    failures = {check: number for number, check in enumerate(scheduled.program.checks)}
    actions = tuple(_Host(emitter, name).actions(scheduled, failures))
    return emitter.module, emitter.launches(actions)


class _Host:
    def __init__(self, emitter: Emitter, name: str) -> None:
        self.emitter, self.name, self.count = emitter, name, 0

    def actions(
        self, scheduled: ScheduledProgram, failures: Mapping[Buffer, int]
    ) -> Iterator[Action]:
        """`failures` numbers each of the program's checks as the signature does."""
        phases = scheduled.phases
        last = {buffer: x for phase in phases for x in phase for buffer in x.step.writes}
        for phase in phases:
            launched: list[Part] = []
            for part in phase:
                if action := self._on_host(part, failures):
                    yield action
                else:
                    launched.append(part)
            for parts in self.emitter.within_limit(launched) if launched else ():
                yield self.emitter.launch(f"{self.name}{self.count}", parts)
                self.count += 1
            # The checks of a hosted nest have been tested in its bodies.
            for check, failure in failures.items():
                if any(part is last[check] for part in launched):
                    yield Check(failure, self.emitter.address(check))

    def _on_host(self, part: Part, failures: Mapping[Buffer, int]) -> Action | None:
        match part.work:
            case LibraryProduct(left=left, right=right, result=result):
                return Multiplication(*map(self._view, (left, right, result)))
            case Invocation(callee=ExternalCall() as callee) as step:
                assert not callee.reports, "the description was read for a CPU"
                return HostCall(callee, tuple(map(self.emitter.address, step.arguments)))
            case HostedNest() as plan:
                return self._nest(plan, failures)
        return None

    def _view(self, matrices: Matrices) -> View:
        (word, start), dtype = self.emitter.address(matrices.buffer), matrices.buffer.dtype
        strides = tuple(step * dtype.itemsize for step in matrices.strides)
        return View(word, dtype, start + matrices.start * dtype.itemsize, matrices.shape, strides)

    def _nest(self, plan: HostedNest, failures: Mapping[Buffer, int]) -> Action:
        nest, bodies = plan.step, []
        for number, body in enumerate(plan.bodies):
            own = {check: failures[outer] for check, outer in checks_of(nest, number).items()}
            bodies.append(tuple(self.actions(body, own)))
        if isinstance(nest, LoopStep):
            condition = self.emitter.address(nest.condition) if nest.condition else None
            return HostLoop(tuple(bodies), nest.counter, condition)
        if isinstance(nest, IfStep):
            return HostIf(tuple(bodies), self._control(nest.condition))
        assert isinstance(nest, BindStep)
        return HostBind(tuple(bodies), {x: self._control(size) for x, size in nest.sizes.items()})

    def _control(self, value: Buffer | Size) -> Address | Size:
        return self.emitter.address(value) if isinstance(value, Buffer) else value
