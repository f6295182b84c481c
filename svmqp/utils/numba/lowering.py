"""numba's pipeline with a leaner lowering, which counts references only where memory can be freed.

numba counts a reference to every array of a tuple at each assignment, and keeps each variable in a stack slot. That is
a third of the IR, and slows down small problems. Here a view borrows the reference of its source.
"""

from collections.abc import Mapping
from typing import Any

from numba import types
from numba.core import cgutils, compiler, ir, ir_utils, lowering, typed_passes, untyped_passes
from numba.core.compiler_machinery import PassManager, register_pass

_VIEW_OPERATIONS = {"build_tuple", "cast", "exhaust_iter", "getiter", "iternext", "null", "pair_first"}
_VIEW_FUNCTIONS = (enumerate, zip)


def _is_view(value: Any, typemap: Mapping[str, Any]) -> bool:
    """Return whether the right side of an assignment refers only to the memory of its operands."""
    if not isinstance(value, ir.Expr) or value.op in _VIEW_OPERATIONS:
        return True
    if value.op == "getattr":
        return isinstance(typemap[value.value.name], types.BaseNamedTuple)
    if value.op == "call":
        function = typemap[value.func.name]
        return isinstance(function, types.NamedTupleClass) or getattr(function, "typing_key", None) in _VIEW_FUNCTIONS
    if value.op in ("getitem", "static_getitem"):
        index = value.index if value.op == "getitem" else value.index_var
        is_basic = index is None or _is_basic_index(typemap[index.name])
        return is_basic and isinstance(typemap[value.value.name], types.Array | types.BaseTuple)
    return False


def _is_basic_index(index_type: Any) -> bool:
    if isinstance(index_type, types.BaseTuple):
        return all(map(_is_basic_index, index_type.types))  # type: ignore[attr-defined]
    return isinstance(index_type, types.Integer | types.SliceType)


def _list_operands(value: Any) -> list[str]:
    if isinstance(value, ir.Expr):
        return [variable.name for variable in value.list_vars()]
    return [value.name] if isinstance(value, ir.Var) else []


def _find_borrowers(definitions: Mapping[str, list[Any]], typemap: Mapping[str, Any]) -> set[str]:
    """Return the variables whose memory outlives their uses. `definitions` has those that refer to any memory.

    The caller keeps the arguments alive, and with them every view of them. A variable that is assigned once keeps its
    memory until that assignment runs again, and in SSA form no view of the earlier value is used after that.
    """
    view_sources = {
        name: {operand for value in values for operand in _list_operands(value) if operand in definitions}
        for name, values in definitions.items()
        if all(_is_view(value, typemap) for value in values)
    }
    argument_views = set(view_sources)
    while other_views := {name for name in argument_views if not view_sources[name] <= argument_views}:
        argument_views -= other_views
    assigned_once = {name for name, values in definitions.items() if len(values) == 1}
    stable = assigned_once | argument_views
    return argument_views | {name for name in assigned_once & set(view_sources) if view_sources[name] <= stable}


class _BorrowingLower(lowering.Lower):
    """As in Python, an owner releases its memory when it is assigned again, or when the function returns."""

    def init(self) -> None:
        super().init()
        typemap = self.fndesc.typemap
        models = self.context.data_model_manager
        definitions = ir_utils.build_definitions(self.blocks)
        references = {
            name: values for name, values in definitions.items() if models[typemap[name]].contains_nrt_meminfo()
        }
        self._borrowers = _find_borrowers(references, typemap)
        self._owners = [name for name in references if name not in self._borrowers]
        self._counting_context = self.context
        self._borrowing_context = self.context.subtarget(enable_nrt=False)
        # These need no stack slot. numba would limit them to those that are used in one block.
        self._singly_assigned_vars = {name for name, values in definitions.items() if len(values) == 1}
        self._singly_assigned_vars.difference_update(self._owners)

    def _find_singly_assigned_variable(self) -> None:
        self._blk_local_varmap: dict[str, Any] = {}

    def lower_inst(self, inst: Any) -> None:
        is_borrowed = isinstance(inst, ir.Assign) and inst.target.name in self._borrowers
        self.context = self._borrowing_context if is_borrowed else self._counting_context
        if isinstance(inst, ir.Return):
            self.incref(self.typeof(inst.value.name), self.loadvar(inst.value.name))
            for name in self._owners:
                self.decref(self.typeof(name), self.loadvar(name))
        super().lower_inst(inst)

    def lower_getitem(self, resty: Any, expr: Any, value: Any, index: Any, signature: Any) -> Any:
        if (pointer := self._build_item_pointer(value.name, index.name)) is None:
            return super().lower_getitem(resty, expr, value, index, signature)
        dtype = self.typeof(value.name).dtype
        return self.context.cast(self.builder, self.context.unpack_value(self.builder, dtype, pointer), dtype, resty)

    def lower_setitem(self, target_var: Any, index_var: Any, value_var: Any, signature: Any) -> None:
        if (pointer := self._build_item_pointer(target_var.name, index_var.name)) is None:
            super().lower_setitem(target_var, index_var, value_var, signature)
            return
        dtype = self.typeof(target_var.name).dtype
        self.context.pack_value(self.builder, dtype, self._cast_var(value_var, dtype), pointer)

    def _build_item_pointer(self, array_name: str, index_name: str) -> Any:
        """Return the address of array[index], or None unless that is one item. numba emits over twice the IR."""
        builder = self.builder
        array_type = self.typeof(array_name)
        index_type = self.typeof(index_name)
        is_tuple = isinstance(index_type, types.BaseTuple)
        index_types = list(index_type) if is_tuple else [index_type]
        has_integers = all(isinstance(each, types.Integer) for each in index_types)
        if not (has_integers and isinstance(array_type, types.Array) and array_type.ndim == len(index_types)):
            return None
        array = self.loadvar(array_name)
        model = self.context.data_model_manager[array_type]
        shape = cgutils.unpack_tuple(builder, model.get(builder, array, "shape"))
        strides = cgutils.unpack_tuple(builder, model.get(builder, array, "strides"))
        index = self.loadvar(index_name)
        indices = cgutils.unpack_tuple(builder, index) if is_tuple else [index]
        for axis, each in enumerate(index_types):
            offset = self.context.cast(builder, indices[axis], each, types.intp)
            if each.signed:
                offset = builder.select(cgutils.is_neg_int(builder, offset), builder.add(offset, shape[axis]), offset)
            indices[axis] = offset
        data = model.get(builder, array, "data")
        return cgutils.get_item_pointer2(self.context, builder, data, shape, strides, array_type.layout, indices)


@register_pass(mutates_CFG=True, analysis_only=False)
class _BorrowingLowering(typed_passes.BaseNativeLowering):
    _name: Any = "svmqp_lowering"
    lowering_class = _BorrowingLower

    def run_pass(self, state: Any) -> Any:
        state.func_ir.blocks = ir_utils.rename_labels(state.func_ir.blocks)  # so that definitions precede their uses
        return super().run_pass(state)


_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.RewriteSemanticConstants,
    untyped_passes.DeadBranchPrune,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.InlineOverloads,
    _BorrowingLowering,
    typed_passes.NoPythonBackend,
)


class Pipeline(compiler.CompilerBase):
    """Compiles loops over arrays. It has no passes for closures, comprehensions, generators or `try` statements."""

    def define_pipelines(self) -> list[PassManager]:
        manager = PassManager("svmqp")
        for compiler_pass in _PASSES:
            manager.add_pass(compiler_pass)
        manager.finalize()
        return [manager]
