"""The stages that all targets share, and what each target adds to them."""

from __future__ import annotations

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Protocol, Self

from fusewright.errors import UnsupportedError
from fusewright.fuse.joins import fuse_joins
from fusewright.fuse.mosaics import flatten_mosaics
from fusewright.fuse.planner import Plan, plan
from fusewright.fuse.products import rewrite_products
from fusewright.fuse.totals import total_by_rows
from fusewright.fuse.writes import prepare_writes
from fusewright.graph.control import Nested, map_bodies
from fusewright.graph.nodes import Graph, Node, Result
from fusewright.graph.printing import format_graph
from fusewright.graph.signature import Signature
from fusewright.graph.simplify import simplify
from fusewright.kernel.ir import Program
from fusewright.kernel.printing import format_program
from fusewright.loops.cpu import Cpu
from fusewright.loops.optimise import optimise_loops
from fusewright.schedule.dim import Band, Tiles, fit, fixed_band, read_dim
from fusewright.system.forks import cached_property
from fusewright.targets.options import Options
from fusewright.targets.platform import Platform
from fusewright.targets.reproducer import reproducible


class Scheduled(Protocol):
    @property
    def program(self) -> Program: ...


@dataclass(frozen=True)
class Compilation(ABC):
    """Each stage is worked out when it is first asked for."""

    graph: Graph
    signature: Signature
    options: Options
    platform: Platform | None = None  # for `export`; code that runs here is for this machine

    # Whether the target's kernels can reduce over their rows as well as along them.
    reduces_across: ClassVar[bool] = False
    # The options that a tuning repository may set.
    tuned_attributes: ClassVar[tuple[str, ...]] = ("dim",)

    def __post_init__(self) -> None:
        # A `dim` is honoured or refused, even by a target that never looks at it.
        with reproducible(self):
            _ = self.tiles

    @staticmethod
    @abstractmethod
    def machine(options: Options) -> object:
        """What else the code that runs here depends on, for the cache key."""

    @abstractmethod
    def artefact(self) -> Any:
        """The code that runs here, as data that pickles."""

    def start(self) -> Callable[[], Any]:
        """Gives a function that waits for the artefact, if other threads can work on that."""
        artefact = self.artefact()
        return lambda: artefact

    @staticmethod
    @abstractmethod
    def load(artefact: Any) -> Any:
        """The kernel that users call."""

    @property
    @abstractmethod
    def scheduled(self) -> Scheduled: ...

    @abstractmethod
    def scheduled_text(self, step: int) -> str:
        """A step of the scheduled program, with its schedule."""

    @abstractmethod
    def narrowed(self, program: Program, steps: slice) -> Scheduled:
        """A program that is a stretch of the scheduled one's steps, with their schedules."""

    @abstractmethod
    def generated(self) -> Iterator[tuple[str, str]]:
        """The stages after scheduling. The last is the final code."""

    def export(self) -> dict[str, bytes]:
        """The files for a caller outside Python, by suffix. ".json" is made by `manifest`."""
        raise UnsupportedError("this target cannot export kernels")

    @property
    def hardware(self) -> str | None:
        """Names what the code is scheduled for, if tilings can be timed on such a machine."""
        return None

    @property
    def cpu(self) -> Cpu | None:
        """What loops are rewritten for, unless the target is an accelerator."""
        return None

    def bands(self) -> list[Band]:
        """The tilings that `dim` may ask for. It is asked only of a compilation without one."""
        reason = "this target takes no tiles" if self.options.schedule else "scheduling is off"
        return [fixed_band(step, reason) for step in self.plan.program.steps]

    @cached_property
    def tiles(self) -> dict[int, Tiles]:
        """What `dim` asks for, by band, checked against `bands`."""
        if not self.options.dim:
            return {}
        return fit(read_dim(str(self.options.dim)), self.with_options(dim=None).bands())

    def with_options(self, **changes: Any) -> Compilation:
        return replace(self, options=replace(self.options, **changes))

    def restarted(self, **given: Any) -> Self:
        """A copy that has worked out no stage, except any that are given. So may fields be."""
        other = copy.copy(self)
        kept = {"processor", *(field.name for field in fields(self))}  # on another machine too
        vars(other).clear()
        vars(other).update({name: x for name, x in vars(self).items() if name in kept} | given)
        return other

    def assuming(self, **given: Any) -> Self:
        """Like `restarted`, but the copy shares the stages up to the plan."""
        shared = {"tiles": self.tiles, "simplified": self.simplified, "plan": self.plan}
        return self.restarted(**shared | given)

    @cached_property
    def simplified(self) -> Graph:
        graph = self.graph
        if self.options.simplify:
            graph = _rewritten(optimise_loops(graph, self.cpu), self.cpu)
        return _with_all_origins(graph)

    @cached_property
    def plan(self) -> Plan:
        return plan(self.simplified, self.options.fuse, self.reduces_across)

    def stages(self) -> Iterator[tuple[str, str]]:
        """The name and the text of each stage."""
        yield "graph", format_graph(self.graph, origins=True)
        yield "simplified", format_graph(self.simplified, origins=True)
        refusals = [
            f"{buffer.name} ({buffer.nbytes} bytes) goes through memory: {why.value}"
            for buffer, why in self.plan.refusals.items()
        ]
        yield "kernels", "\n\n".join([format_program(self.plan.program), *refusals])
        yield "schedules", format_program(self.scheduled.program, self.scheduled_text)
        yield from self.generated()


def _rewritten(graph: Graph, cpu: Cpu | None) -> Graph:
    graph = simplify(prepare_writes(graph))
    graph = flatten_mosaics(rewrite_products(graph) if cpu else graph)
    return map_bodies(total_by_rows(fuse_joins(graph)), lambda body: _rewritten(body, cpu))


def _with_all_origins(graph: Graph) -> Graph:
    """A loop or a branch without an origin takes one from its bodies, and not from its reader."""
    graph = map_bodies(graph, _with_all_origins)
    inner: dict[Node, str] = {
        node: origin
        for node in graph.nodes()
        if isinstance(node, Result) and isinstance(node.source, Nested)
        for body in node.source.bodies
        for origin in itertools.islice(body.origins.values(), 1)
    }
    return replace(graph, origins={**inner, **graph.origins}).with_all_origins()
