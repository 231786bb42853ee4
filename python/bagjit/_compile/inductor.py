"""Makes Inductor fuse lookups, under torch.compile and in AOTInductor.

The pass takes the CPU's own place in Inductor. That is no setting, so a user's options and passes
neither replace it nor are replaced, and theirs still see each lookup. Inductor's caches key on it.
"""

import functools
import hashlib
from pathlib import Path
from typing import Any

from torch.fx import GraphModule

from bagjit._compile.backward import fuse_backward
from bagjit._compile.forward import fuse_forward
from bagjit._extension._ops import ops
from bagjit._pytorch._torch_private import inductor_device_passes

_Pass, _device_passes = inductor_device_passes()


@functools.cache
def _fingerprint() -> str:
    """Of the whole package: a cached graph also holds what our shapes and formulas traced to."""
    digest = hashlib.sha256(ops.version().encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class _FuseLookups(_Pass):  # type: ignore[misc, valid-type]
    def __init__(self, earlier: Any) -> None:
        self._earlier = earlier  # another library's pass for the CPU

    def __call__(self, module: GraphModule) -> None:
        if self._earlier is not None:
            self._earlier(module)
        graph = module.graph
        fuse_forward(graph, with_gradients=False)
        for node in graph.find_nodes(op="call_function", target=ops.pool.default):
            node.target = ops.pool_forward.default
        fuse_backward(graph)

    def uuid(self) -> object:
        """None turns the caches off, if the earlier pass asks for that."""
        theirs = "" if self._earlier is None else self._earlier.uuid()
        return None if theirs is None else (_fingerprint(), theirs)


def install() -> None:
    """Called whenever a lookup is traced, which is before Inductor looks in its caches."""
    current = _device_passes.get("cpu")
    if not isinstance(current, _FuseLookups):
        _device_passes["cpu"] = _FuseLookups(current)
