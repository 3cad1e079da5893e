"""A `PiecewiseLinearFunction` as an ordinary expression. Outside its points, the nearest piece carries on."""

from collections.abc import Sequence

import numpy as np
from pyomo.core.expr import Expr_ifExpression, InequalityExpression
from pyomo.core.expr.numeric_expr import MaxExpression, MinExpression

from idaes_estim.compiler.elements import Term


def by_halves(argument: Term, ends: Sequence[float], pieces: Sequence[Term]) -> Term:
    """The first piece whose end the argument has not passed, or the last. A long table stays shallow."""
    if not ends:
        return pieces[0]
    k = len(ends) // 2
    return Expr_ifExpression(
        (
            InequalityExpression((argument, ends[k]), False),
            by_halves(argument, ends[:k], pieces[: k + 1]),
            by_halves(argument, ends[k + 1 :], pieces[k + 1 :]),
        )
    )


def written_out(expression: Term) -> Term:
    function, arguments = expression.pw_linear_function, expression.args
    corners = [np.array([function._points[i] for i in simplex], float) for simplex in function._simplices]
    pieces = [linear(*arguments) for linear in function._linear_functions]
    if len(arguments) == 1:
        ends = [float(simplex.max()) for simplex in corners]
        return by_halves(arguments[0], sorted(ends)[:-1], [pieces[i] for i in np.argsort(ends)])
    # A point's least barycentric coordinate is greatest in the simplex that holds it.
    candidates = []
    for simplex, piece in zip(corners, pieces, strict=True):
        vertices = np.vstack([simplex.T, np.ones(len(simplex))])
        if np.linalg.det(vertices):
            rows = np.linalg.inv(vertices).tolist()
            coordinates = [sum(w * a for w, a in zip(row, [*arguments, 1], strict=True)) for row in rows]
            candidates.append((MinExpression(tuple(coordinates)), piece))
    deepest, result = MaxExpression(tuple(depth for depth, _ in candidates)), candidates[0][1]
    for depth, piece in candidates[1:]:
        result = Expr_ifExpression((InequalityExpression((deepest, depth), False), piece, result))
    return result
