"""A network's `forward` as a graph of steps, so that a tile can stop in it and go on later.

torch.fx records what `forward` does with stand-ins for the network's parts. A step calls the real part, with its hooks.
"""

import copy
from collections import Counter
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import GraphAppendingTracer

from crwkv_sr.layers import CRM, Block
from crwkv_sr.layers.branch import is_watched

Step = fx.Node
Hook = Callable[..., Any]
Take = Callable[[Step, Callable[[], Any]], Any]  # takes a step, given what computes it


def has_crm(net: object) -> bool:
    """Whether this is a network whose result in one place depends on all the picture."""
    return isinstance(net, nn.Module) and any(isinstance(module, CRM) for module in net.modules())


class Graph:
    """With `split`, each block that holds a CRM is a step of its own. Without, the whole network is one step."""

    def __init__(self, net: nn.Module, *, split: bool) -> None:
        graph = fx.Graph()
        tracer = GraphAppendingTracer(graph)
        self.input = graph.placeholder("image")
        stand_in = _stand_in(net, tracer) if split and not is_watched() else _Call(net, tracer)
        with torch.no_grad():
            self.output: Step = stand_in(fx.Proxy(self.input, tracer)).node
        self.steps: list[Step] = list(graph.nodes)
        self.features: set[Step] = set()  # what has been through a module, unlike the picture and its plain functions
        for step in self.steps:
            if step.name.startswith("module") or self.features.intersection(step.all_input_nodes):
                self.features.add(step)

    def needed(self, goal: Step, known: Container[Step]) -> list[Step]:
        """`goal` and the steps on which it depends, in order, going back no further than those that are `known`."""
        found = {goal}
        for step in reversed(self.steps):
            if step in found and step not in known:
                found.update(step.all_input_nodes)
        return [step for step in self.steps if step in found]

    def run(self, goal: Step, known: Mapping[Step, Callable[[], Tensor]], take: Take) -> Any:
        """The result of `goal`. `known` reads some results, and the others live no longer than they are needed."""
        steps, values = self.needed(goal, known), dict[Step, Any]()
        uses = Counter(source for step in steps if step not in known for source in step.all_input_nodes)
        for step in steps:
            if step in known:
                values[step] = known[step]()
                continue
            values[step] = take(step, partial(_result, step, values))
            for source in step.all_input_nodes:
                uses[source] -= 1
                if not uses[source]:
                    del values[source]
        return values[goal]


def _result(step: Step, values: Mapping[Step, Any]) -> Any:
    arguments, keywords = fx.map_arg((step.args, step.kwargs), values.__getitem__)
    if isinstance(step.target, str):
        return getattr(arguments[0], step.target)(*arguments[1:], **keywords)
    return step.target(*arguments, **keywords)


class _Call:
    """Stands for a module, and records a call of it as one step."""

    def __init__(self, module: nn.Module, tracer: GraphAppendingTracer) -> None:
        self._module, self._tracer = module, tracer

    def __call__(self, *arguments: Any, **keywords: Any) -> fx.Proxy:
        return self._tracer.create_proxy("call_function", self._module.__call__, arguments, keywords, name="module")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _stand_in(module: nn.Module, tracer: GraphAppendingTracer) -> Any:
    """A `_Call`, or a shallow copy with stand-ins for its parts, so that other threads can go on using the module."""
    is_list = type(module).forward is nn.Module.forward
    if not is_list and (isinstance(module, Block | CRM) or "forward" in vars(module) or not has_crm(module)):
        return _Call(module, tracer)
    twin = copy.copy(module)
    twin._modules = {name: None if part is None else _stand_in(part, tracer) for name, part in module._modules.items()}
    twin._forward_pre_hooks = _as_steps(module._forward_pre_hooks, partial(_before, module), tracer)
    twin._forward_hooks = _as_steps(module._forward_hooks, partial(_after, module), tracer)
    return twin


def _as_steps(hooks: Mapping[int, Hook], call: Hook, tracer: GraphAppendingTracer) -> Any:
    """Hooks that record a call of the real ones, which then see the real module and real tensors."""

    def record(hook: Hook, _: nn.Module, *arguments: Any) -> fx.Proxy:
        return tracer.create_proxy("call_function", partial(call, hook), arguments, {}, name="hook")

    return {key: partial(record, hook) for key, hook in hooks.items()}


def _before(module: nn.Module, hook: Hook, inputs: tuple[Tensor]) -> Tensor:
    changed = hook(module, inputs)
    (x,) = inputs if changed is None else changed if isinstance(changed, tuple) else (changed,)
    return x


def _after(module: nn.Module, hook: Hook, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output if (changed := hook(module, inputs, output)) is None else changed
