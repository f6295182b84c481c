"""Lowering a function to LLVM IR, and generating machine code from that.

numba optimises and generates machine code for every function together with all of its callees, so a function that is
five calls deep is compiled six times. Here each function is lowered to IR once. Callers link that IR, and a call from
Python adds a wrapper and compiles the whole tree once.
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding
from numba import types
from numba.core import codegen, compiler, registry, target_extension, typing
from numba.core.environment import Environment
from numba.extending import models, register_model


class Target(target_extension.CPU):
    """numba compiles its own implementations, such as that of np.zeros, with the decorator of the caller's target."""


TARGET_NAME = "svmqp"
target_extension.target_registry[TARGET_NAME] = Target


class _MemoizedFunction(types.Function):
    """An operator or a built-in function that tries its dozens of templates only once for each argument list."""

    def __init__(self, templates: tuple[Any, ...]) -> None:
        super().__init__(templates)
        self._signatures: dict[tuple[Any, ...], Any] = {}

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        key = *args, *dict(kws).items()
        if key not in self._signatures:
            self._signatures[key] = super().get_call_type(context, args, kws)
        return self._signatures[key]


register_model(_MemoizedFunction)(models.OpaqueModel)
_get_memoized_function = cache(_MemoizedFunction)


class _TypingContext(typing.Context):
    """Memoizes function types. Being separate, it does not affect the numba code of a program that uses svmqp."""

    def resolve_value_type(self, val: Any) -> Any:
        value_type = super().resolve_value_type(val)
        return _get_memoized_function(value_type.templates) if type(value_type) is types.Function else value_type

    def resolve_function_type(self, func: Any, args: Any, kws: Any) -> Any:
        """numba passes the two indexing operators themselves, and not their types."""
        is_indexing = func in (operator.getitem, operator.setitem)
        return super().resolve_function_type(self.resolve_value_type(func) if is_indexing else func, args, kws)


@cache
def _get_context() -> Any:
    return registry.cpu_target.target_context.subtarget(target=Target, typing_context=_TypingContext())


def create_flags(options: dict[str, Any]) -> Any:
    """Return the flags for numba's `options`. None is inherited from whichever caller comes first."""
    defaults = {"nopython": True, "_nrt": True, "fastmath": False, "forceinline": False, "error_model": "numpy"}
    flags: Any = compiler.Flags()
    registry.cpu_target.options.parse_as_flags(flags, defaults | options)
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    return flags


class _IRLibrary(codegen.JITCodeLibrary):
    """The IR of a function and its callees, which is only linked into other libraries."""

    def _optimize_functions(self, module: Any) -> None:
        """Simplify each definition, and prune its reference counts. numba also builds a pipeline for declarations."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                pass_manager, pass_builder = self._codegen._function_pass_manager(opt=1)
                pass_manager.run(function, pass_builder)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        """Let several libraries define the same callee. numba would copy the module to change that."""
        for function in self._final_module.functions:
            if not function.is_declaration and function.linkage == binding.Linkage.external:
                function.linkage = binding.Linkage.linkonce_odr
        self._shared_module = self._final_module
        self._finalize_dynamic_globals()
        self._finalized = True


class _EntryLibrary(codegen.JITCodeLibrary):
    """The machine code of a function and its Python wrapper. No other library links it."""

    wrapper_name: str

    def _optimize_functions(self, module: Any) -> None:
        """Leave the wrapper to the module's pipeline, which includes the same passes."""
        module.data_layout = self._codegen._data_layout

    def _get_module_for_linking(self) -> Any:
        """Return only the wrapper's name. numba parses this module at every start, to see what the code defines."""
        return binding.parse_assembly(f'define void @"{self.wrapper_name}"() {{ ret void }}')


class LoweredFunction(NamedTuple):
    """The IR of one function for one set of argument types."""

    signature: Any
    descriptor: Any
    library: _IRLibrary

    @classmethod
    def from_source(
        cls, function: Callable[..., Any], argument_types: tuple[Any, ...], flags: Any, pipeline_class: type
    ) -> LoweredFunction:
        context = _get_context()
        library = _IRLibrary(context.codegen(), function.__qualname__)
        with target_extension.target_override(TARGET_NAME):
            result = compiler.compile_extra(
                context.typing_context, context, function, argument_types, None, flags, {}, library, pipeline_class
            )
        library.finalize()
        descriptor = result.fndesc
        descriptor.typemap = descriptor.calltypes = None  # they cannot be pickled
        # This environment lacks the wrapper's constants, so it must not be reused for a wrapper from the disk cache.
        Environment._memo.pop(descriptor.env_name, None)
        return cls(result.signature, descriptor, library)

    @classmethod
    def from_bitcode(cls, signature: Any, descriptor: Any, bitcode: bytes) -> LoweredFunction:
        library = _IRLibrary(registry.cpu_target.target_context.codegen(), descriptor.qualname)
        library._final_module = binding.parse_bitcode(bitcode)
        library._finalize_final_module()
        return cls(signature, descriptor, library)

    def to_bitcode(self) -> tuple[Any, Any, bytes]:
        """Return the arguments of `from_bitcode`, which can be pickled."""
        return self.signature, self.descriptor, self.library._final_module.as_bitcode()

    def compile_entry(self, flags: Any) -> Any:
        """Generate the machine code for a call from Python, and return numba's compile result."""
        context = compiler._make_subtarget(registry.cpu_target.target_context, flags)
        environment = Environment.from_fndesc(self.descriptor)
        library = _EntryLibrary(context.codegen(), self.library.name)
        library.wrapper_name = self.descriptor.llvm_cpython_wrapper_name
        library.enable_object_caching()
        library.add_linking_library(self.library)
        with context.push_code_library(library):
            context.create_cpython_wrapper(library, self.descriptor, environment, None, release_gil=True)
        return compiler.compile_result(
            typing_context=context.typing_context,
            target_context=context,
            entry_point=context.get_executable(library, self.descriptor, environment),
            signature=self.signature,
            objectmode=False,
            lifted=(),
            fndesc=self.descriptor,
            library=library,
            environment=environment,
        )
