import functools

import numpy as np
import pyomo.environ as pyo
import pytest

from idaes_estim.model.batch import Cloud, read_cloud, step_cloud
from tests import stock
from tests.plants import ode

load = functools.cache(stock.load)


def distance_from_single_steps(name, spread, steps):
    _, plant, step = load(name)
    model, start = plant.compiled, plant.compiled.start
    u = np.array([step.get(tag, value) for tag, value in zip(model.tags.inputs, start.u, strict=True)])
    cloud = Cloud.around(start, start.x + spread * np.random.default_rng(0).normal(size=(4, len(start.x))))
    points = [cloud.point(row) for row in range(len(cloud))]
    for _ in range(steps):
        cloud = step_cloud(model, cloud, u, model.sample_time, np.full(len(start.x), 1e-8))
        points = [model.step(point, u, model.sample_time) for point in points]
    cloud, values = read_cloud(model.everything, cloud)
    assert cloud.ok.all()
    expected = np.array([model.everything.values(point)[1] for point in points])
    return (np.abs(values - expected) / np.maximum(model.variables.scale, np.abs(expected))).max()


@pytest.mark.parametrize("name", ["recycle", "cstr_variable_volume", "gas_blowdown", "pid_gas_tank"])
def test_agrees_with_single_steps(name):
    assert distance_from_single_steps(name, 1e-3, 3) < 1e-5


@pytest.mark.parametrize("spread", [1e-3, 0.1])
def test_points_change_chart_each_in_its_own_time(spread):
    assert distance_from_single_steps("pendulum", spread, 8) < 1e-4
    assert len(load("pendulum")[1].compiled.charts) > 1


def test_a_stiff_plant_follows_its_closed_form():
    m = ode({"a": 1.0, "b": 1.0}, lambda v: {"a": -(v["a"] ** 2), "b": 1e7 * (v["a"] - v["b"])})
    model, sizes = m.plant.compiled, np.array([0.5, 1.0, 4.0])
    cloud = Cloud.around(model.start, np.outer(sizes, model.start.x))
    cloud = step_cloud(model, cloud, np.empty(0), 1.0, np.full(2, 1e-8))
    expected = sizes / (1 + sizes)
    assert read_cloud(model.tags.readout, cloud)[1] == pytest.approx(np.c_[expected, expected], abs=1e-6)


def test_a_point_that_fails_is_marked_and_the_others_go_on():
    m = ode({"x": 1.0}, lambda v: {"x": v["x"] ** 2}, outputs={"root": lambda v: pyo.sqrt(v["x"])})
    model = m.plant.compiled
    # From 2, x is infinite at time 0.5. At -1 there is no root.
    cloud = Cloud.around(model.start, np.outer([0.5, 2.0, -1.0], model.start.x))
    cloud = step_cloud(model, cloud, np.empty(0), 1.0, np.full(1, 1e-8))
    assert cloud.ok.tolist() == [True, False, True]
    cloud, values = read_cloud(model.tags.readout, cloud)
    assert cloud.ok.tolist() == [True, False, False]
    assert values == pytest.approx(np.array([[1, 1], [0, 0], [0, 0]]), abs=1e-6)
