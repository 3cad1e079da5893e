"""An external function in a compiled library, called as IDAES's steam and cubic packages are."""

import shutil
import subprocess

import pyomo.environ as pyo
import pytest

import idaes_estim as ie
from tests.plants import ode

# The start of AMPL's two structures, as far as Pyomo fills them.
SOURCE = r"""
#include <string.h>
typedef struct { int n, nr, *at; double *ra; const char **sa; double *derivs, *hes; } arglist;
typedef struct exports {
    void *err;
    void (*add)(const char *, double (*)(arglist *), int, int, void *, struct exports *);
} exports;

static double rate(arglist *a) {
    double k = strcmp(a->sa[0], "fast") ? 0.5 : 1.0, x = a->ra[0], y = a->ra[1];
    if (a->derivs) { a->derivs[0] = 2 * k * x * y; a->derivs[1] = k * x * x; }
    if (a->hes) { a->hes[0] = 2 * k * y; a->hes[1] = 2 * k * x; a->hes[2] = 0; }
    return k * x * x * y;
}
void funcadd_ASL(exports *ae) { ae->add("rate", rate, 1, 3, 0, ae); }
"""


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
def test_values_and_derivatives_come_from_the_library(tmp_path):
    (tmp_path / "rate.c").write_text(SOURCE)
    subprocess.run(["cc", "-shared", "-fPIC", "rate.c", "-o", "rate.so"], cwd=tmp_path, check=True)
    holder = pyo.ConcreteModel()
    holder.rate = pyo.ExternalFunction(library=str(tmp_path / "rate.so"), function="rate")
    m = ode(
        {"x": 2.0}, lambda v: {"x": -holder.rate("slow", v["x"], v["u"])}, inputs={"u": 1.0}, measured=["x"]
    )
    m.ekf = ie.EKF(
        plant=m.plant, prior={"x": ie.Gaussian(2, 0.1)}, process_noise={}, measurement_noise={"x": 1}
    )
    estimate = m.ekf.step(u_prev={"u": 1}, y={})
    assert (estimate["x"], estimate.std("x")) == pytest.approx((1, 0.1 / 4), rel=1e-3)
    # From x = 1, one sample under u gives 1 / (1 + u / 2).
    m.nmpc = ie.NMPC(plant=m.plant, horizon=1, setpoints={"x": 0.8}, move_weights={"u": 0})
    assert m.nmpc.step(estimate).u["u"] == pytest.approx(0.5, rel=1e-3)
