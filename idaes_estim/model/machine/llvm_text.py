"""The instructions of a CasADi function, written in LLVM's text form.

Whatever the code calls, it calls by address, so no linker has to find a symbol on any system.
"""

import ctypes
import struct
import sys
from collections.abc import Callable
from functools import cache
from itertools import accumulate

import casadi as ca

ENTRY = "entry"

# LLVM's time grows faster than a function's size. Frames of this size also need no stack probes on Windows.
_INSTRUCTIONS_A_PART, _LARGEST_ON_STACK = 400, 400
_ARGUMENTS = "ptr %inputs, ptr %held, ptr %outputs"
_HEADER = "declare double @llvm.sqrt.f64(double)\ndeclare double @llvm.fabs.f64(double)\n"


def _truth(comparison: str) -> str:
    return f"{{r}}.c = fcmp {comparison}\n{{r}} = uitofp i1 {{r}}.c to double"


def _logic(operation: str) -> str:
    return (
        "{r}.a = fcmp une double {a}, 0.0\n{r}.b = fcmp une double {b}, 0.0\n"
        f"{{r}}.c = {operation} i1 {{r}}.a, {{r}}.b\n{{r}} = uitofp i1 {{r}}.c to double"
    )


# The result is r, and the operands are a and b.
_FORMULAS = {
    ca.OP_ADD: "{r} = fadd double {a}, {b}",
    ca.OP_SUB: "{r} = fsub double {a}, {b}",
    ca.OP_MUL: "{r} = fmul double {a}, {b}",
    ca.OP_DIV: "{r} = fdiv double {a}, {b}",
    ca.OP_ASSIGN: "{r} = fmul double {a}, 1.0",
    ca.OP_NEG: "{r} = fmul double {a}, -1.0",
    ca.OP_TWICE: "{r} = fadd double {a}, {a}",
    ca.OP_SQ: "{r} = fmul double {a}, {a}",
    ca.OP_INV: "{r} = fdiv double 1.0, {a}",
    ca.OP_SQRT: "{r} = call double @llvm.sqrt.f64(double {a})",
    ca.OP_FABS: "{r} = call double @llvm.fabs.f64(double {a})",
    ca.OP_LT: _truth("olt double {a}, {b}"),
    ca.OP_LE: _truth("ole double {a}, {b}"),
    ca.OP_EQ: _truth("oeq double {a}, {b}"),
    ca.OP_NE: _truth("une double {a}, {b}"),
    ca.OP_NOT: _truth("oeq double {a}, 0.0"),
    ca.OP_AND: _logic("and"),
    ca.OP_OR: _logic("or"),
    ca.OP_IF_ELSE_ZERO: "{r}.c = fcmp une double {a}, 0.0\n{r} = select i1 {r}.c, double {b}, double 0.0",
    ca.OP_SIGN: (
        "{r}.a = fcmp ogt double {a}, 0.0\n{r}.b = fcmp olt double {a}, 0.0\n"
        "{r}.c = select i1 {r}.a, double 1.0, double {a}\n{r} = select i1 {r}.b, double -1.0, double {r}.c"
    ),
}
_UNARY = "exp log sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh floor ceil erf log1p expm1"
_BINARY = "pow fmin fmax fmod remainder atan2 copysign hypot"


def _pointer(function: object) -> str:
    return _at_address(ctypes.cast(function, ctypes.c_void_p).value or 0)  # type: ignore[arg-type]


def _at_address(address: int) -> str:
    return f"inttoptr (i64 {address} to ptr)"


def _python(name: str) -> str:
    return _pointer(getattr(ctypes.pythonapi, name))


@cache
def _formulas() -> dict[int, str]:
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    formulas = dict(_FORMULAS)
    for names, operands in ((_UNARY, "double {a}"), (_BINARY, "double {a}, double {b}")):
        for name in names.split():
            call = f"{{r}} = call double {_pointer(getattr(library, name))}({operands})"
            formulas[getattr(ca, f"OP_{name.upper()}")] = call
    return formulas | {ca.OP_CONSTPOW: formulas[ca.OP_POW]}


@cache
def _interpreted(operation: int, n_operands: int) -> ca.Function:
    """An operation that C's library lacks, such as erfinv, as a function that is left to CasADi."""
    operands = [ca.MX.sym("operand") for _ in range(n_operands)]
    result = (ca.MX.unary if n_operands == 1 else ca.MX.binary)(operation, *operands)
    return ca.Function("interpreted", operands, [result])


def _literal(number: float) -> str:
    return "0x" + struct.pack(">d", number).hex()


class _Writer:
    """Writes instructions into parts. A value that a later part needs goes through its slot in `%work`."""

    def __init__(self) -> None:
        self.parts: list[list[str]] = []
        self.constants: dict[int, str] = {}
        self._names: dict[int, str] = {}  # By slot, for the values at hand in this part.
        self._places: dict[int, tuple[str, int]] = {}  # Where in memory a slot's value is.
        self._unstored: dict[int, tuple[list[str], str]] = {}  # The part that made it, and its name there.
        self._count = 0

    def begin_part(self) -> None:
        self.lines: list[str] = []
        self.parts.append(self.lines)
        self._names = {}

    def fresh(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def element(self, array: str, index: int, lines: list[str]) -> str:
        name = self.fresh()
        lines.append(f"{name} = getelementptr double, ptr {array}, i64 {index}")
        return name

    def store(self, value: str, array: str, index: int, lines: list[str]) -> None:
        lines.append(f"store double {value}, ptr {self.element(array, index, lines)}")

    def load(self, array: str, index: int) -> str:
        place, name = self.element(array, index, self.lines), self.fresh()
        self.lines.append(f"{name} = load double, ptr {place}")
        return name

    def read(self, slot: int) -> str:
        name = self._names.get(slot) or self.constants.get(slot)
        if name is None:
            if slot in self._unstored:
                lines, value = self._unstored.pop(slot)
                self.store(value, "%work", slot, lines)
                self._places[slot] = "%work", slot
            name = self._names[slot] = self.load(*self._places[slot])
        return name

    def forget(self, slot: int) -> None:
        self._names.pop(slot, None)
        self._unstored.pop(slot, None)
        self.constants.pop(slot, None)

    def define(self, slot: int, name: str) -> None:
        self._names[slot], self._unstored[slot] = name, (self.lines, name)
        self.constants.pop(slot, None)

    def locate(self, slot: int, array: str, index: int) -> None:
        self.forget(slot)
        self._places[slot] = array, index

    def call(self, address: int, sources: list[int], targets: list[int], free: int) -> int:
        """Arguments and results pass through `%work`, from `free` on. Returns how much of it is needed."""
        for i, slot in enumerate(sources):
            self.store(self.read(slot), "%work", free + i, self.lines)
        first_result = free + len(sources)
        arguments, results = (self.element("%work", i, self.lines) for i in (free, first_result))
        self.lines.append(f"call void {_at_address(address)}(ptr {arguments}, ptr null, ptr {results})")
        for i, slot in enumerate(targets):
            if slot >= 0:
                self.define(slot, self.load("%work", first_result + i))
        return first_result + len(targets)


def of_function(function: ca.Function, held: bool, address_of: Callable[[ca.Function], int]) -> str:
    """A module whose `ENTRY` evaluates an SX function. `address_of` gives the code of those that it calls."""
    starts_in = accumulate(map(function.nnz_in, range(function.n_in())), initial=0)
    inputs = [("%inputs", start) for start in starts_in]
    if held:
        inputs[function.n_in() - 1] = "%held", 0
    outputs = list(accumulate(map(function.nnz_out, range(function.n_out())), initial=0))
    nodes = function.instructions_sx() if function.find_functions() else None
    writer, formulas = _Writer(), _formulas()
    n_slots = work_size = function.sz_w()
    for k in range(function.n_instructions()):
        if k % _INSTRUCTIONS_A_PART == 0:
            writer.begin_part()
        operation, targets = function.instruction_id(k), function.instruction_output(k)
        if operation == ca.OP_CONST:
            writer.forget(targets[0])
            writer.constants[targets[0]] = _literal(function.instruction_constant(k))
            continue
        sources = function.instruction_input(k)
        if operation in formulas:
            first, last, result = writer.read(sources[0]), writer.read(sources[-1]), writer.fresh()
            writer.lines.append(formulas[operation].format(r=result, a=first, b=last))
            writer.define(targets[0], result)
        elif operation == ca.OP_INPUT:
            array, start = inputs[sources[0]]
            writer.locate(targets[0], array, start + sources[1])
        elif operation == ca.OP_OUTPUT:
            writer.store(writer.read(sources[0]), "%outputs", outputs[targets[0]] + targets[1], writer.lines)
        else:
            if nodes is not None and operation == ca.OP_CALL:
                callee = nodes[k].which_function()
            else:
                callee = _interpreted(operation, len(sources))
            work_size = max(work_size, writer.call(address_of(callee), sources, targets, n_slots))
    return _module(writer.parts, work_size)


def _module(parts: list[list[str]], work_size: int) -> str:
    arguments = f"{_ARGUMENTS}, ptr %work"
    lines = [_HEADER]
    for i, part in enumerate(parts):
        lines += [f"define internal void @part{i}({arguments}) nounwind {{", *part, "ret void\n}"]
    calls = [f"call void @part{i}({arguments})" for i in range(len(parts))]
    lines.append(f"define void @{ENTRY}({_ARGUMENTS}) nounwind {{")
    if work_size <= _LARGEST_ON_STACK:
        lines += [f"%work = alloca double, i32 {work_size + 1}", *calls]
    else:
        lines += [
            f"%work = call ptr {_python('PyMem_RawMalloc')}(i64 {8 * work_size})",
            "%refused = icmp eq ptr %work, null\nbr i1 %refused, label %fail, label %run",
            f"fail:\ncall ptr {_python('PyErr_NoMemory')}()\nret void\nrun:",
            *calls,
            f"call void {_python('PyMem_RawFree')}(ptr %work)",
        ]
    return "\n".join([*lines, "ret void\n}"])


def of_callback(function: object, n_outputs: int) -> str:
    """A module whose `ENTRY` calls a Python function with the addresses of the inputs and the outputs.

    ctypes would print an exception and drop it. Here it stays pending, and stops any further calls.
    """
    return f"""
@two_addresses = private constant [3 x i8] c"KK\\00"
define void @{ENTRY}({_ARGUMENTS}) nounwind {{
  call ptr {_pointer(ctypes.memset)}(ptr %outputs, i32 255, i64 {8 * n_outputs})  ; All ones is a NaN.
  %pending = call ptr {_python("PyErr_Occurred")}()
  %clear = icmp eq ptr %pending, null
  br i1 %clear, label %run, label %end
run:
  %result = call ptr (ptr, ptr, ...) {_python("PyObject_CallFunction")}(
    ptr {_at_address(id(function))}, ptr @two_addresses, ptr %inputs, ptr %outputs)
  call void {_python("Py_DecRef")}(ptr %result)
  br label %end
end:
  ret void
}}
"""
