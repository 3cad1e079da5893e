import gc
import operator
import weakref

import casadi as ca
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from idaes_estim.model.machine import equations, llvm_text
from idaes_estim.model.machine.equations import MachineFunction, call_directly

X, U = ca.SX.sym("x", 3), ca.SX.sym("u", 2)
NAMES = (
    "exp log sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh floor ceil erf erfinv log1p expm1"
)
UNARY = [getattr(ca, name) for name in (*NAMES.split(), "sqrt", "fabs", "sign", "logic_not")]
UNARY += [operator.neg, lambda a: 2 * a, lambda a: a * a, lambda a: 1 / a, lambda a: a**1.7]
BINARY = [operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.lt, operator.le]
BINARY += [ca.eq, ca.ne, ca.fmin, ca.fmax, ca.fmod, ca.remainder, ca.atan2, ca.copysign, ca.hypot]
BINARY += [ca.logic_and, ca.logic_or, lambda a, b: ca.if_else(a > 0, ca.sqrt(a), b)]


def interpreted(formulas, x, u):
    return np.array(ca.Function("reference", [X, U], [formulas])(x, u).nonzeros())


def test_every_operation_agrees_with_casadi_on_awkward_numbers():
    formulas = ca.vcat([f(X[0]) for f in UNARY] + [f(X[0], U[1]) for f in BINARY])
    code, numbers = MachineFunction.of(X, U, formulas), [0.0, 0.3, -0.7, 1.0, 2.5, -3.0, np.inf, np.nan]
    for a in numbers:
        for b in numbers:
            x, u = [a, 0, 0], [0, b]
            np.testing.assert_allclose(code(x, u), interpreted(formulas, x, u), rtol=1e-14)


@settings(max_examples=40, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 9))
def test_values_pass_between_the_parts_of_a_long_function(seed, part):
    random, terms = np.random.default_rng(seed), [*ca.vertsplit(X), *ca.vertsplit(U), ca.SX(0.7)]
    for _ in range(60):
        a, b = (terms[i] for i in random.integers(len(terms), size=2))
        terms.append([a + b, a * ca.sin(b), ca.fmax(a, 0.3 * b)][random.integers(3)])
    formulas, (x, u) = ca.vcat(terms[::4]), np.split(random.normal(size=5), [3])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llvm_text, "_INSTRUCTIONS_A_PART", part)
        patch.setattr(llvm_text, "_LARGEST_ON_STACK", 20 * (seed % 2))
        np.testing.assert_allclose(
            MachineFunction.of(X, U, formulas)(x, u), interpreted(formulas, x, u), 1e-12
        )


def test_a_function_that_is_not_inlined_is_compiled_once(monkeypatch):
    a, b = ca.SX.sym("a"), ca.SX.sym("b", 2)
    inner = ca.Function("inner", [a, b], [ca.exp(a) * b, a + b[0], a * b[1]], {"never_inline": True})
    formulas = ca.vcat([inner(X[0], U)[0], inner(X[1] * X[2], X[:2])[2]])
    compiled, compile_text = [], equations._compile
    monkeypatch.setattr(equations, "_compile", lambda text: compiled.append(text) or compile_text(text))
    x, u = [0.1, 0.2, 0.3], [2.0, 3.0]
    for factor in (1, 2):
        assert MachineFunction.of(X, U, factor * formulas)(x, u) == pytest.approx(
            factor * np.array([2 * np.exp(0.1), 3 * np.exp(0.1), 0.012])
        )
    assert len(compiled) == 3
    jacobian = ca.jacobian(formulas, X)
    assert MachineFunction.of(X, U, jacobian)(x, u) == pytest.approx(interpreted(jacobian, x, u))


class Fussy(ca.Callback):
    def __init__(self, name):
        ca.Callback.__init__(self)
        self.construct(name, {})

    def eval(self, arguments):
        return self.on_numbers(arguments[0].nonzeros())

    def on_numbers(self, numbers):
        if numbers[0] < 0:
            raise KeyboardInterrupt
        return [3 * numbers[0]]


def test_python_functions_are_called_and_an_interrupt_comes_through():
    plain, direct = Fussy("plain"), Fussy("direct")
    call_directly(direct)
    code = MachineFunction.of(X, U, direct(X[0]) + plain(X[1]))
    with pytest.raises(KeyboardInterrupt):
        code([-1, 2, 0], [0, 0])
    assert code([1, 2, 0], [0, 0]) == [9]


def test_short_code_is_shared_but_only_by_equal_functions():
    first, same, other = (MachineFunction.of(X, U, factor * X) for factor in (2, 2, 3))
    assert first.address == same.address != other.address
    del first
    gc.collect()
    assert same([1, 2, 3], [0, 0]).tolist() == [2, 4, 6] and other([1, 2, 3], [0, 0]).tolist() == [3, 6, 9]


def test_long_code_is_freed_with_its_owner(monkeypatch):
    monkeypatch.setattr(equations, "_SHORT_TEXT", 0)
    engines, compile_text = [], equations._compile
    monkeypatch.setattr(equations, "_compile", lambda text: engines.append(compile_text(text)) or engines[-1])
    owner = weakref.ref(MachineFunction.of(X, U, X * U[0]))
    gc.collect()
    assert owner() is None and engines[0].closed


def test_arguments_of_the_wrong_size_are_refused():
    with pytest.raises(ValueError, match="takes 3 and 2"):
        MachineFunction.of(X, U, X)([1.0], [1.0, 2.0])
