from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

import idaes_estim as ie
from idaes_estim.storage import read_archive, write_archive
from idaes_estim.studies.switched_examples import box_jenkins, three_regimes, three_regions

CASES = {
    "markov": (three_regimes, {"modes": 3, "method": "markov"}),
    "mixture": (lambda *a, **k: three_regimes(*a, dwell=1, **k), {"modes": 3, "method": "mixture"}),
    "regions": (three_regions, {"modes": 3, "method": "regions", "na": 1, "nb": 1}),
    "gmm": (three_regions, {"modes": 3, "method": "gmm", "na": 1, "nb": 1}),
    "box-jenkins": (
        lambda *a, **k: box_jenkins(*a, dwell=50, **k),
        {"modes": 2, "method": "markov", "nc": 1, "nd": 1},
    ),
}
every_case = pytest.mark.parametrize("case", CASES)


@cache
def identified(case):
    example, options = CASES[case]
    return ie.identify_switched(example(1000)[0], output="y", **options)


def fresh(case, rows=120):
    return CASES[case][0](rows, seed=1)


@every_case
@settings(max_examples=6)
@given(row=st.integers(5, 118), value=st.floats(-20, 20) | st.just(np.nan))
def test_a_forecast_never_sees_the_value_that_it_predicts(case, row, value):
    log = fresh(case)[0]
    changed = log.copy()
    changed.iloc[row, 1] = value
    changed.iloc[row + 1 :] = 0.5
    before, after = (
        identified(case).predict(each).to_frame().drop(columns="y_measured") for each in (log, changed)
    )
    pd.testing.assert_frame_equal(before.iloc[: row + 1], after.iloc[: row + 1], check_exact=True)
    assert before["y"].iloc[row + 1] != after["y"].iloc[row + 1]


@every_case
def test_a_free_run_ignores_outputs_after_its_start(case):
    log = fresh(case)[0]
    pd.testing.assert_series_equal(
        identified(case).simulate(log).mean, identified(case).simulate(log.assign(y=log.y.iloc[:2])).mean
    )


@pytest.mark.parametrize("case", ["markov", "mixture", "box-jenkins"])
def test_intervals_cover_what_they_claim_and_err_wide_with_few_outputs(case):
    log = fresh(case, 2400)[0]
    assert identified(case).predict(log, level=0.9).coverage == pytest.approx(0.9, abs=0.04)
    # Across a missing output the modes are merged into one Gaussian, which overstates a heavy tail.
    sparse = identified(case).predict(log.assign(y=log.y.iloc[::3]), level=0.9)
    assert sparse.ok.iloc[5:].all()
    assert 0.86 < sparse.coverage < 0.97


def test_one_mode_runs_as_its_transfer_function():
    model, log = identified("markov"), fresh("markov")[0]
    a1, a2, b1, b2, offset = model.parameters.loc[1]
    u, gain = log["u"].to_numpy(), 1 / (1 - a1 - a2)
    wanted = lfilter([0, b1, b2], [1, -a1, -a2], u - u[0]) + gain * (offset + (b1 + b2) * u[0])
    run = model.simulate(log[["u"]], mode=1)
    np.testing.assert_allclose(run, wanted, atol=1e-8)
    impulse = lfilter([1], [1, -a1, -a2], np.eye(500)[0])
    assert run.std.iloc[-1] == pytest.approx(model.noise_std[1] * np.linalg.norm(impulse), rel=0.05)
    started = model.simulate(log[["u"]], mode=1, start=7.0).mean.iloc[0]
    assert started == pytest.approx(7 * (a1 + a2) + (b1 + b2) * u[0] + offset)


def test_box_jenkins_errors_are_those_of_the_inverse_noise_filter():
    log = box_jenkins(500)[0]
    model = ie.identify_switched(log, output="y", modes=1, nc=1, nd=1, offset=False)
    a1, a2, b1, b2, c, d = model.parameters.loc[0]
    wanted = lfilter([1, -c], [1, d], log["y"] - lfilter([0, b1, b2], [1, -a1, -a2], log["u"]))
    np.testing.assert_allclose(model.predict(log).errors.tail(400), wanted[-400:], atol=1e-8)


def test_a_run_that_diverges_says_so():
    u = np.random.default_rng(0).normal(size=3000)
    y = np.zeros(3000)
    for t in range(1, 3000):  # Unstable, and held by feedback.
        u[t - 1] -= y[t - 1]
        y[t] = 1.3 * y[t - 1] + u[t - 1] + 0.01 * np.sin(t**2)
    log = pd.DataFrame({"u": u, "y": y})
    run = ie.identify_switched(log, output="y", na=1, nb=1, modes=1).simulate(log)
    assert (run.status.iloc[-1], run.rmse) == ("diverged", np.inf)


@every_case
def test_stepping_equals_running_and_goes_on_from_a_run(case):
    log = fresh(case)[0]
    log.iloc[[70, 71, 90], 1] = log.iloc[80, 0] = np.nan
    sensor = identified(case).soft_sensor()
    whole = sensor.run(log)
    sensor.run(log.iloc[:60])
    for k in range(60, 120):
        u_prev = {"u": log["u"].iloc[k - 1]}
        with pytest.raises(ie.TagError):
            sensor.step(u_prev=u_prev, y={"Y": 1.0})
        ahead, reading = sensor.forecast(u_prev=u_prev), sensor.step(u_prev=u_prev, y={"y": log["y"].iloc[k]})
        assert reading.status == whole.status.iloc[k]
        np.testing.assert_allclose([ahead["y"], reading["y"]], whole.mean.iloc[k])
        np.testing.assert_allclose(reading.probabilities, whole.probabilities.iloc[k])
    assert whole.status.iloc[81] == "input missing"
    assert whole.ok.iloc[83:].all()


def test_an_input_without_delay_is_given_in_u():
    log = fresh("markov")[0]
    model = ie.identify_switched(log, output="y", delay=0, nb=3, modes=1)
    sensor = model.soft_sensor()
    means = [sensor.step(u={"u": row.u}, y={"y": row.y}).mean for row in log.itertuples()]
    np.testing.assert_allclose(means, model.predict(log))
    with pytest.raises(ie.LogError, match="'u' acts without delay"):
        sensor.step(u_prev={"u": 1.0})


def test_the_sensor_reports_the_current_mode():
    log, truth = fresh("markov", 1000)
    table = pd.crosstab(identified("markov").soft_sensor().run(log).mode, truth)
    assert table.max(axis=1).sum() > 0.95 * 998


def test_adapting_equals_fitting_to_everything():
    log = box_jenkins(1000)[0]
    sensor = ie.identify_switched(log.iloc[:300], output="y", modes=1).soft_sensor(adapt=True)
    sensor.run(log.iloc[298:])
    whole = ie.identify_switched(log, output="y", modes=1)
    np.testing.assert_allclose(sensor.identified.parameters, whole.parameters, atol=1e-4)


@pytest.mark.parametrize("noise_model", [{}, {"nc": 1, "nd": 1}])
def test_forgetting_follows_a_changed_gain(noise_model):
    model = ie.identify_switched(box_jenkins(1000)[0], output="y", modes=1, **noise_model)
    before, sensor = model.parameters, model.soft_sensor(adapt=True, forgetting=0.99)
    sensor.run(box_jenkins(1500, seed=1)[0] * [0.5, 1])
    assert sensor.identified.parameters.loc[0, "u(t-1)"] == pytest.approx(2, abs=0.1)
    pd.testing.assert_frame_equal(model.parameters, before)


def test_a_log_at_another_rate_is_refused():
    with pytest.raises(ie.LogError, match="2 apart, but the model's sample time is 1"):
        identified("markov").predict(fresh("markov")[0].iloc[::2])


def dated():
    log, truth = box_jenkins(200, dwell=50)
    log.index = pd.date_range("2024-05-01", periods=200, freq="min", tz="Asia/Shanghai")
    return ie.identify_switched(
        log.rename(columns={"y": "=硅 $x$"}), output="=硅 $x$", labels=truth.to_numpy()
    )


def test_switching_and_dwell_times():
    model = dated()
    assert model.switching_times.strftime("%H:%M").tolist() == ["00:50", "01:40", "02:30"]
    assert model.segments["rows"].tolist() == [48, 50, 50, 50]
    assert model.dwell_times["mean"].tolist() == [pd.Timedelta(minutes=49), pd.Timedelta(minutes=50)]
    np.testing.assert_allclose(model.transitions, [[96 / 98, 2 / 98], [1 / 99, 98 / 99]])
    assert model.predict(model.log).to_csv().startswith("time,'=硅 $x$,")


@pytest.mark.parametrize("case", [*CASES, "dated"])
def test_a_saved_model_comes_back_whole(case, tmp_path):
    model = dated() if case == "dated" else identified(case)
    model.save(tmp_path / "model.npz")
    loaded, log = ie.Identification.load(tmp_path / "model.npz"), model.log.iloc[:50]
    assert (repr(loaded), loaded.to_csv()) == (repr(model), model.to_csv())
    assert loaded.selection.to_csv() == model.selection.to_csv()
    pd.testing.assert_frame_equal(loaded.predict(log).to_frame(), model.predict(log).to_frame())


STORED = Path(__file__).parents[1] / "stored" / "switched_model_v1.npz"


def test_a_file_of_format_1_still_forecasts_its_plant():
    forecast = ie.Identification.load(STORED).predict(pd.DataFrame({"u": [0.0, 0, 0], "y": [-5.0, 3, 0]}))
    np.testing.assert_allclose(forecast.mean.iloc[1:], [-0.4 * -5 + 1.5, -0.3 * 3 - 1.7], atol=0.1)


def test_a_file_with_a_part_missing_or_a_newer_format_is_refused(tmp_path):
    _, facts, arrays = read_archive(STORED, "switched model", 1)
    write_archive(tmp_path / "newer.npz", "switched model", 3, facts, arrays)
    write_archive(tmp_path / "cut.npz", "switched model", 1, facts, arrays | {"coefficients": np.ones(2)})
    for name, message in (("newer.npz", "newer"), ("cut.npz", "damaged")):
        with pytest.raises(ie.StorageError, match=message):
            ie.Identification.load(tmp_path / name)


def font_with(character, path):
    from fontTools.fontBuilder import FontBuilder
    from fontTools.pens.ttGlyphPen import TTGlyphPen

    builder, names = FontBuilder(1000), [".notdef", "sign"]
    builder.setupGlyphOrder(names)
    builder.setupCharacterMap({ord(character): "sign"})
    builder.setupGlyf({name: TTGlyphPen(None).glyph() for name in names})
    builder.setupHorizontalMetrics(dict.fromkeys(names, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Noto Sans CJK JP", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return path


@pytest.mark.filterwarnings("error")
def test_plots_find_a_font_for_a_name_or_say_that_there_is_none(tmp_path, monkeypatch):
    from matplotlib.font_manager import fontManager

    monkeypatch.setattr(
        fontManager, "ttflist", [font for font in fontManager.ttflist if "DejaVu" in font.name]
    )
    model = dated()
    with pytest.warns(UserWarning, match="missing from font"):
        model.plot(tmp_path / "modes.png")
    fontManager.addfont(font_with("硅", tmp_path / "one.ttf"))
    for result in (model, model.predict(model.log)):
        assert "硅" in result.plot(tmp_path / "plot.png").axes[0].get_ylabel()
