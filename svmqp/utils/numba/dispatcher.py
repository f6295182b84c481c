"""The dispatchers behind svmqp's numba decorators, which find or compile the code for each set of argument types."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import types
from numba.core import compiler, dispatcher, event, registry, target_extension, typing

from svmqp.utils.numba.codegen import LoweredFunction, Target, create_flags
from svmqp.utils.numba.disk_cache import CacheFiles, CodeCache
from svmqp.utils.numba.lowering import Pipeline


class _IRDispatcher(registry.CPUDispatcher):
    """Gives compiled callers the IR of `function`, with numba's `options`. The function may not recurse."""

    _compiler: Any
    targetctx: Any
    _pipeline_class: type = compiler.Compiler

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(function, targetoptions={"nopython": True})
        self._options = options
        self._lowered: dict[tuple[Any, ...], LoweredFunction] = {}

    def lower_function(self, argument_types: tuple[Any, ...]) -> LoweredFunction:
        """Return the function's IR, and make it available to callers."""
        if argument_types not in self._lowered:
            lowered = self._lowered[argument_types] = self._create_ir(argument_types)
            self.targetctx.insert_user_function(lowered.library, lowered.descriptor, [lowered.library])
        return self._lowered[argument_types]

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Type a call from compiled code."""
        python_signature, folded_types = self._compiler.fold_argument_types(args, kws)
        signature = self.lower_function(tuple(folded_types)).signature
        name = self.py_func.__name__
        return typing.make_concrete_template(name, name, [signature]), python_signature, folded_types, {}

    def get_overload(self, sig: Any) -> Any:
        """Return the key under which a caller finds the IR for a signature or for a tuple of argument types."""
        return self.lower_function(tuple(getattr(sig, "args", sig))).library

    def _create_ir(self, argument_types: tuple[Any, ...]) -> LoweredFunction:
        flags = create_flags(self._options)
        return LoweredFunction.from_source(self.py_func, argument_types, flags, self._pipeline_class)


target_extension.jit_registry[Target] = lambda **options: partial(_IRDispatcher, options=options)
target_extension.dispatcher_registry[Target] = _IRDispatcher


class Dispatcher(_IRDispatcher):
    """Can be called from Python too, and keeps the IR and the machine code on disk."""

    _pipeline_class = Pipeline

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(function, options)
        self._ir_files = CacheFiles(function, ".ir")
        self._cache = _ScheduledCodeCache(self)
        self._compiler = _EntryCompiler(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        except SystemError as error:
            # A pending signal's handler runs while numba converts the result, and numba overlooks its exception.
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__ is not None:
                cause = cause.__cause__
            raise cause from None

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """A literal argument gets no specialisation of its own."""
        keyword_types = {name: types.unliteral(each) for name, each in dict(kws).items()}
        return super().get_call_template(tuple(map(types.unliteral, args)), keyword_types)

    def compile_entry(self, argument_types: tuple[Any, ...]) -> Any:
        """Compile the function for a call from Python."""
        self.targetctx.refresh()  # the wrapper needs the implementations that `CodeCache` does not import
        return self.lower_function(argument_types).compile_entry(create_flags(self._options))

    def _create_ir(self, argument_types: tuple[Any, ...]) -> LoweredFunction:
        key = self._cache._index_key(argument_types, self.targetctx.codegen())
        if (stored := self._ir_files.load(key)) is not None:
            return LoweredFunction.from_bitcode(*stored)
        lowered = super()._create_ir(argument_types)
        if not lowered.library.has_dynamic_globals:
            self._ir_files.save(key, lowered.to_bitcode())
        return lowered


class _EntryCompiler(dispatcher._FunctionCompiler):  # type: ignore[name-defined]
    def __init__(self, owner: Dispatcher) -> None:
        super().__init__(owner.py_func, owner.targetdescr, owner.targetoptions, {}, Pipeline)
        self._owner = owner

    def compile(self, args: Any, return_type: Any) -> Any:
        return self._owner.compile_entry(tuple(args))


class _ScheduledCodeCache(CodeCache):
    def __init__(self, owner: Dispatcher) -> None:
        super().__init__(owner.py_func)
        self._owner = owner

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """After a miss, look again once the other cores have helped: one of them may have compiled this function."""
        if (result := super().load_overload(sig, target_context)) is not None:
            return result
        from svmqp.utils.numba.scheduler import get_scheduler  # a run with a filled cache does not need it

        with event.trigger_event("numba:compile", {"dispatcher": self._owner, "args": sig, "return_type": None}):
            get_scheduler().prepare_entry(self._owner.py_func, tuple(sig))
        return super().load_overload(sig, target_context)
