"""Fuses the lookups of an exported program, since `torch.export` runs no passes of ours."""

from typing import TYPE_CHECKING

from torch.fx import GraphModule, Node

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def fuse_lookups(program: "ExportedProgram") -> "ExportedProgram":
    """Makes the program's independent lookups one call, in place, and returns the program.

    `torch.compile` and AOTInductor do this by themselves.

    Args:
        program: From `torch.export.export`, without `preserve_module_call_signature`.
    """
    from torch.export import ExportedProgram

    from bagjit._compile.forward import fuse_forward

    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"program is a {type(program).__name__}: must be the result of torch.export.export"
        )
    if kept := [entry.fqn for entry in program.module_call_graph if entry.fqn and entry.signature]:
        raise ValueError(
            f"program preserves the call signature of {kept[0]}, and fused lookups cross modules: "
            "export it without preserve_module_call_signature"
        )
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            fuse_forward(module.graph, with_gradients=True)
            module.recompile()
    outputs = program.graph.output_node().args[0]
    for spec, output in zip(program.graph_signature.output_specs, outputs, strict=True):
        if isinstance(output, Node):
            spec.arg.name = output.name
    program.validate()
    return program
