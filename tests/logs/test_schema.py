"""What a log says of its units reaches the estimates."""

import io
from functools import cache

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pyomo.dae import ContinuousSet, DerivativeVar
from pyomo.environ import units

import idaes_estim as ie
from idaes_estim.logs import follow_log

GALLON, PSI = 3.785411784e-3, 0.0689475729317
# For each tag, spellings with the factor and offset that give the tag's own unit.
UNITS = {
    "time": [("s", 1, 0), ("Min", 60, 0), ("Minutes", 60, 0), ("HRS", 3600, 0), ("ms", 1e-3, 0)],
    "flow": [
        ("m3/h", 1 / 3600, 0),
        ("m³/s", 1, 0),
        ("gpm", GALLON / 60, 0),
        ("bbl/d", 42 * GALLON / 86400, 0),
    ],
    "temp": [("°C", 1, 0), ("K", 1, -273.15), ("deg F", 5 / 9, -160 / 9), ("DEGF", 5 / 9, -160 / 9)],
    "pres": [("barg", 1, 1.01325), ("psig", PSI, 1.01325), ("psia", PSI, 0), ("kPag", 0.01, 1.01325)],
    "mass": [("KG/H", 1 / 3600, 0), ("t/h", 1 / 3.6, 0), ("lb/min", 0.45359237 / 60, 0)],
    "salt": [("wt%", 0.01, 0), ("%", 0.01, 0), ("ppmw", 1e-6, 0), ("-", 1, 0)],
    "volume": [("m3", 1, 0), ("L", 1e-3, 0), ("gal", GALLON, 0)],
}
CLEAN = pd.DataFrame(
    {
        "flow": 1e-3,
        "temp": [27, 28, 29.5],
        "pres": 1.5,
        "mass": 0.5,
        "salt": 0.12,
        "volume": [0, np.nan, 0.125],
    },
    pd.Index([0.0, 60, 120], name="time"),
)


def equations():
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 600))
    m.volume = pyo.Var(m.t, initialize=0, units=units.m**3)
    m.filling = DerivativeVar(m.volume)
    m.flow = pyo.Var(m.t, initialize=1e-3, units=units.m**3 / units.s)
    m.temp = pyo.Var(m.t, initialize=300, units=units.K)
    m.pres = pyo.Var(m.t, initialize=1e5, units=units.Pa)
    m.mass = pyo.Var(m.t, initialize=1, units=units.kg / units.s)
    m.salt = pyo.Var(m.t, initialize=0.1, units=units.dimensionless)
    m.other = pyo.Var(m.t, initialize=1)
    m.balance = pyo.Constraint(m.t, rule=lambda m, t: m.filling[t] == m.flow[t])
    m.rest = pyo.Constraint(
        m.t, rule=lambda m, t: m.other[t] == m.temp[t] * m.mass[t] * m.salt[t] / m.pres[t]
    )
    m.volume[0].fix()
    return m


def attach(m, shown, **options):
    inputs = {tag: m.component(tag) for tag in CLEAN if tag != "volume"}
    m.plant = ie.PlantModel(
        inputs=inputs, measured={"volume": m.volume}, units=shown, sample_time=60, time_unit="s", **options
    )
    return m.plant


@pytest.fixture(scope="module")
def estimator():
    m = equations()
    plant = attach(m, {"temp": "degC", "pres": "bar"})
    m.estimator = ie.EKF(plant=plant, process_noise={"volume": 0.001}, measurement_noise={"volume": 0.01})
    yield m.estimator


@cache
def clean_mean(estimator):
    return estimator.run(CLEAN).mean


def assert_clean(estimator, log):
    np.testing.assert_allclose(estimator.run(log).mean, clean_mean(estimator), rtol=1e-7, atol=1e-12)


def table(chosen, layout):
    """The clean log as rows of cells. In a layout with flags, a missing sample is a number flagged bad."""
    chosen = {tag: chosen[tag] for tag in UNITS}
    columns = {
        tag: (CLEAN.reset_index()[tag] - offset) / factor for tag, (_, factor, offset) in chosen.items()
    }
    rows, unit = pd.DataFrame(columns).to_numpy().tolist(), {tag: entry[0] for tag, entry in chosen.items()}
    if layout == "unit row":
        return [list(unit), list(unit.values()), *rows]
    if layout == "long":
        header = [f"Time ({unit['time']})", "TagName", "Value", "Unit", "Quality"]
        cells = ((row[0], tag, value) for row in rows for tag, value in zip(CLEAN, row[1:], strict=True))
        return [
            header,
            *([t, tag, v if v == v else 7, unit[tag], 192 if v == v else 24] for t, tag, v in cells),
        ]
    if layout == "flags":
        header = [f"{tag} [{unit[tag]}]" for tag in unit] + ["volume.Quality"]
        return [header, *([*r, "0"] if r[-1] == r[-1] else [*r[:-1], 7, "0x80310000"] for r in rows)]
    return [[f"{tag.title()} ({unit[tag]})" for tag in unit], *rows]


@settings(max_examples=40, derandomize=True, deadline=None, phases=[Phase.generate])
@given(
    chosen=st.fixed_dictionaries({tag: st.sampled_from(options) for tag, options in UNITS.items()}),
    layout=st.sampled_from(["header", "unit row", "long", "flags"]),
    form=st.sampled_from([",.", ";,", "\t.", "\t,", "xlsx"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    route=st.sampled_from(["file", "parquet", "join", "feed"]),
)
def test_any_unit_layout_and_encoding_gives_the_clean_estimates(
    estimator, tmp_path_factory, chosen, layout, form, encoding, route
):
    rows, path = (
        table(chosen, layout),
        tmp_path_factory.mktemp("log") / ("log.xlsx" if form == "xlsx" else "log.csv"),
    )
    if form == "xlsx":
        pd.DataFrame(rows).to_excel(path, header=False, index=False)
    else:
        cells = [
            [c if isinstance(c, str) else f"{c:.15e}".replace(".", form[1]) for c in row] for row in rows
        ]
        text = "".join(form[0].join(row) + "\r\n" for row in cells)
        path.write_bytes(text.encode(encoding))
    log = ie.read_log(path)
    if route == "parquet":
        log.to_parquet(path.with_suffix(".parquet"))
        log = ie.read_log(path.with_suffix(".parquet"))
    if route == "join":
        log = log.iloc[:, :3].join(log.iloc[:, 3:])
    assert_clean(estimator, log)
    if route == "feed" and form != "xlsx":
        right, stated = clean_mean(estimator)["volume"].iloc[-1], {}
        estimator.reset()
        *_, last = estimator.follow(follow_log(io.StringIO(text), stated), units=stated)
        assert last["volume"] == pytest.approx(right, rel=1e-7)


def in_minutes(time="time (min)", flow="flow (L/s)"):
    log = CLEAN.assign(flow=1.0).set_axis(CLEAN.index / 60).rename_axis(time)
    return log.rename(columns={"flow": flow}).to_csv()


@pytest.mark.parametrize(
    "time", ["Time (Min)", "time_min", "time in min", "Minutes", "t [min]", "TimeMin", "t/min"]
)
def test_time_in_minutes(estimator, read, time):
    text = in_minutes(time)
    for log in (read(text), pd.read_csv(io.StringIO(text)), pd.read_csv(io.StringIO(text), index_col=0)):
        assert_clean(estimator, log)


def test_units_survive_pandas(estimator, read):
    log, lab = read(in_minutes(flow="FI-1 (L/s)"), columns={"FI-1": "FI"}), read("time (min),density\n1,5\n")
    named = log.rename(columns={"FI": "flow"})
    for changed in (
        named,
        named.join(lab),
        lab.join(named, how="outer"),
        pd.concat([named, lab], axis=1),
        pd.concat([named.iloc[:1], named.iloc[1:].assign(extra=1.0)]),
        named.merge(lab, how="left", left_index=True, right_index=True),
        lab.combine_first(named),
        named.reset_index(),
        read(named.to_csv()),
        pd.read_csv(io.StringIO(named.reset_index().to_csv(index=False))),
        ie.screen_log(named).cleaned,
        read(in_minutes(flow="FI-1 (L/s)")).rename(columns={"FI-1 (L/s)": "flow"}),
    ):
        assert_clean(estimator, changed)
    with pytest.raises(ie.LogError, match=r"'flow' has no unit.*'FI', which was in L/s"):
        estimator.run(log.set_axis(named.columns, axis=1))
    with pytest.raises(ie.LogError, match="min in one part and h in another"):
        estimator.run(named.join(read("time (h),density\n1,5\n")))


@pytest.mark.parametrize(
    ("unit", "reason"), [("kg/s", "different"), ("zorbs", "not a known"), ("Mbbl/d", "ambiguous")]
)
def test_a_doubtful_unit_is_refused_with_the_option_that_settles_it(estimator, read, unit, reason):
    text = in_minutes(flow=f"flow ({unit})")
    with pytest.raises(ie.LogError, match=f"flow.*{unit}.*{reason}.*units=.*--unit"):
        estimator.run(read(text))
    estimator.reset()
    with pytest.raises(ie.LogError, match=reason):
        list(estimator.follow(follow_log(io.StringIO(text))))
    assert_clean(estimator, read(text, units={"flow": "L/s"}))
    with pytest.raises(ie.LogError, match="not a unit of time"):
        estimator.run(read(in_minutes("time (ticks)")))


@pytest.mark.parametrize(
    ("tag", "wanted", "right"),
    [
        ("salt", "mol%", 10),
        ("salt", "wt%", 10),
        ("salt", "ppmv", 1e5),
        ("pres", "barg", -0.01325),
        ("temp", "DEG F", 80.33),
    ],
)
def test_the_units_option_converts(tag, wanted, right):
    m = equations()
    assert ie.simulate(attach(m, {tag: wanted}), steps=1).truth[tag].iloc[-1] == pytest.approx(right)


@pytest.mark.parametrize(
    ("tag", "wanted"), [("shifted", "degC"), ("salt", "kg/h"), ("salt", "zorbs"), ("mass", "ton/h")]
)
def test_the_units_option_never_only_relabels(tag, wanted):
    m = equations()
    m.shifted = pyo.Expression(m.t, rule=lambda m, t: m.temp[t] + 0.5)
    with pytest.raises(ie.FlowsheetError, match=f"{tag}.*{wanted}"):
        attach(m, {tag: wanted}, inferred={"shifted": m.shifted}).refresh()


def test_a_simulation_keeps_the_time_unit_of_its_inputs(estimator):
    run = ie.simulate(estimator.config.plant, inputs=pd.read_csv(io.StringIO(in_minutes())))
    assert run.units["time"] == "min"
    assert run.log.to_csv().startswith("time [min],")
    assert estimator.run(run.log.assign(volume=np.nan)).mean["volume"].iloc[-1] == pytest.approx(0.12)


def test_an_identified_model_converts_a_later_log():
    u = np.random.default_rng(0).normal(size=200)
    log = pd.DataFrame({"y (degC)": 20 + np.roll(u, 1) + 0.01 * np.sin(np.arange(200) ** 2), "u": u})
    log = log.set_axis(60.0 * log.index).rename_axis("time (s)")
    model = ie.identify_switched(log, output="y", inputs=["u"], modes=1, na=1, nb=1)
    other = pd.DataFrame({"y (K)": log["y (degC)"].to_numpy() + 273.15, "u": u}).rename_axis("time (min)")
    np.testing.assert_allclose(model.predict(other).mean, model.predict(log).mean)


def test_units_that_pandas_drops_are_missed(estimator, read):
    varied = CLEAN.assign(temp=[80.6, 82.4, 85.1])
    log = read(varied.to_csv(), units={"temp": "degF"})
    for changed in (
        log.rolling(1).mean(),
        log.ewm(alpha=1).mean().where(log.notna()),
        log.apply(lambda column: column),
    ):
        assert_clean(estimator, changed)
    with pytest.raises(ie.LogError, match="pandas has dropped them"):
        estimator.run(log.expanding().max())
    for changed in (CLEAN[["flow"]].join(log.drop(columns="flow")), CLEAN.assign(temp=log["temp"])):
        with pytest.raises(ie.LogError, match="'temp' was read in degF"):
            estimator.run(changed)
        changed.attrs.setdefault("units", {})["temp"] = "degF"
        assert_clean(estimator, changed)
    assert_clean(estimator, CLEAN)
    assert estimator.run(read(varied.to_csv())).ok.all()


def test_an_ending_that_may_be_a_unit_is_judged_by_the_flowsheet(estimator, read):
    options = {"columns": {"T_F": "temp"}}
    of_feed = CLEAN.rename(columns={"temp": "T_F"})
    assert_clean(estimator, read(of_feed.to_csv(), **options))
    text = of_feed.assign(T_F=[80.6, 82.4, 85.1]).to_csv()
    with pytest.raises(ie.LogError, match=r"temp.*ends in F.*units="):
        estimator.run(read(text, **options))
    estimator.reset()
    with pytest.raises(ie.LogError, match="ends in F"):
        list(estimator.follow(follow_log(io.StringIO(text), stated := {}, **options), units=stated))
    assert_clean(estimator, read(text, units={"temp": "F"}, **options))
    assert estimator.run(read(text, units={"temp": "degC"}, **options)).mean["temp"].iloc[-1] == 85.1


def test_estimates_name_the_unit_of_their_own_index(estimator, read):
    assert estimator.run(read(in_minutes())).units["time"] == "min"
    assert estimator.run(CLEAN).units["time"] == "s"


def test_a_flowsheet_without_units_must_bear_out_a_stated_one(read):
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 600))
    m.T, m.Q = pyo.Var(m.t, initialize=300), pyo.Var(m.t, initialize=0, bounds=(0, 100))
    m.dT = DerivativeVar(m.T)
    m.balance = pyo.Constraint(m.t, rule=lambda m, t: m.dT[t] == m.Q[t] / 3000)
    m.T[0].fix()
    m.plant = ie.PlantModel(inputs={"Q": m.Q}, measured={"T": m.T}, sample_time=60)
    m.ekf = ie.EKF(plant=m.plant, process_noise={"T": 0.1}, measurement_noise={"T": 0.1})
    assert m.ekf.run(read("time (s),Q (%),T (K)\n0,50,300\n60,0,301\n")).ok.all()
    for text, remedy in (
        ("time,Q,T (degC)\n0,50,27\n60,0,28\n", "units="),
        ("time,Q,T (degF)\n0,50,80\n60,0,200\n", "units=.'T': 'K'"),
        ("time,Q,T (degR)\n0,50,540\n60,0,541\n", "units=.'T': 'K'"),
        ("time (min),Q,T\n0,50,300\n1,0,301\n", "time_unit="),
    ):
        with pytest.raises(ie.LogError, match=f"no unit for.*PlantModel.{remedy}"):
            m.ekf.run(read(text))
        m.ekf.reset()
        with pytest.raises(ie.LogError, match="no unit for"):
            list(m.ekf.follow(follow_log(io.StringIO(text), stated := {}), units=stated))
        assert len(m.ekf.run(read(text, units={"T": "", "time": ""})).mean) == 2
