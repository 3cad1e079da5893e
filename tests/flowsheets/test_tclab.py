import numpy as np
import pytest

from idaes_estim.flowsheets import tclab


def test_backward_steps_match_the_state_space_form(solve):
    U_a, U_h, U_s, C_H, C_S = 0.043, 0.022, 0.036, 6.38, 0.98
    lost = -(U_a + U_h + U_s)
    conductances = [[lost, U_h, U_s, 0], [U_h, lost, 0, U_s], [U_s, 0, -U_s, 0], [0, U_s, 0, -U_s]]
    A = np.array(conductances) / np.array([[C_H], [C_H], [C_S], [C_S]])
    heating = np.array([0.04 * 80, 0.02 * 30, 0, 0]) / C_H
    rise = np.array([20.0, 5.0, 0.0, 0.0])

    m = tclab.build_flowsheet(samples=3)
    first, second = m.fs.heater.values()
    first.power.fix(80)
    second.power.fix(30)
    temperatures = [first.temperature, second.temperature, first.reading, second.reading]
    for temperature, start in zip(temperatures, rise, strict=True):
        temperature[0].fix(295.15 + start)
    solve(m)

    for _ in range(3):
        rise = np.linalg.solve(np.eye(4) - A, rise + heating)
    assert [temperature[3].value - 295.15 for temperature in temperatures] == pytest.approx(rise, abs=1e-8)


def test_an_offset_moves_only_the_reading(solve):
    m = tclab.build_flowsheet(samples=1)
    second = m.fs.heater[2]
    second.sensor_offset.fix(-2.0)
    second.reading[0].unfix()
    second.reading_rate[0].fix(0.0)
    solve(m)
    assert second.reading[1].value == pytest.approx(293.15, abs=1e-8)
    assert second.temperature[1].value == pytest.approx(295.15, abs=1e-8)
