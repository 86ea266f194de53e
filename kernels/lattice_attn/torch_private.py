"""All that this package takes from torch's private API, each with the reason."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

# One pass over the weights where the public operators take three.
softmax_backward = torch._softmax_backward_data

# A device checks the condition itself, so the host does not wait for it.
assert_on_device = torch._assert_async

Function = TypeVar("Function", bound=Callable[..., Any])


def version_of(x: Tensor) -> int:
    """It changes when `x` is written to. Inference tensors keep no count."""
    return 0 if x.is_inference() else x._version


def let_export_save(record: Any) -> None:
    """An exported program can be saved only if each named tuple among its inputs has a name."""
    name = f"lattice_attn.{record.__name__}"
    torch.utils._pytree._register_namedtuple(record, serialized_type_name=name)


def next_node_number() -> int:
    """Each thread numbers its autograd nodes in the order in which they are made."""
    return int(torch.autograd._get_sequence_nr())


def running_node_number() -> int | None:
    """During a backward pass, the number of the node that runs. Nothing else tells which forward
    pass activation checkpointing is repeating."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def move_hooks(old: torch.nn.Module, new: torch.nn.Module) -> None:
    """torch has no way to list a module's hooks. Their handles still remove them afterwards."""
    vars(new).update(
        {name: x for name, x in vars(old).items() if "hook" in name and name[0] == "_"}
    )


def is_exporting() -> bool:
    """In torch 2.11 the public function of this name is also true under torch.compile."""
    return bool(torch.compiler._is_exporting_flag)


def uncompiled(function: Function) -> Function:
    """`torch.compiler.disable`, which as a decorator would double the time of our import."""
    disabled = torch._disable_dynamo(function)  # it loads the compiler only when called

    @wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        return (disabled if torch.compiler.is_compiling() else function)(*arguments, **named)

    return cast(Function, call)


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, likewise without loading the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
