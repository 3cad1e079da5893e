"""Spellings against factors from NIST Special Publication 811, appendix B, or from their definitions."""

import pytest

from idaes_estim.logs.columns import split_unit, time_unit_in
from idaes_estim.logs.units import UnitError, convert

GALLON, POUND, PSI, ATM = 3.785411784e-3, 0.45359237, 6894.757, 101_325
# What 2 of each spelling is in the first unit of the row.
SPELLINGS = [
    ("m³/s", 2 / 3600, "m3/h|M3/H|m³/h|m^3/hr|m3 / h|m3h|m3_h|m3 h-1|m³·h⁻¹|cu m/h|CMH|m3 per hour|m**3/h"),
    ("m³/s", 2e-3 / 60, "L/min|l/min|LPM|L/MIN|l/m|litres/min|Liters per minute"),
    ("m³/s", 2e-6 / 60, "mL/min|ML/MIN|ml/min|cc/min"),
    ("m³/s", 2 * GALLON / 60, "gpm|GPM|USGPM|US gal/min|gal/min|GAL/MIN"),
    ("m³/s", 84 * GALLON / 86400, "bbl/d|BBL/D|BPD|bbl/day|b/d|barrels/day"),
    ("m³/s", 2e6 * GALLON / 86400, "MGD"),
    ("m³/s", 2e3 / 86400, "ML/d|MLD|Ml/d"),
    ("m³/s", 2 * 4.719474e-4, "cfm|ft3/min|FT3/MIN|cu ft/min|ACFM"),
    ("kg/s", 2 / 3600, "kg/h|KG/H|Kg/Hr|kg/hr.|kgh|kg_h|kg h^-1|kg.h-1"),
    ("kg/s", 2 / 3.6, "t/h|T/H|tonne/h|mt/h|MT/HR|te/h|MTPH"),
    ("kg/s", 2 * POUND / 3.6, "klb/h|KLB/HR|KPPH"),
    ("mol/s", 2 / 3.6, "kmol/h|KMOL/H|kgmole/h|kg-mol/hr"),
    ("mol/s", 2 * POUND / 3.6, "lbmol/h|LBMOL/HR|lb-mol/h"),
    ("mol/s", 2 / 22.41397e-3 / 3600, "Nm3/h|NM3/H|Nm³/h|Nm^3/h"),
    ("mol/s", 2 * 1.195287 / 60, "SCFM"),
    ("K", 275.15, "degC|°C|ºC|℃|DEG C|Deg. C|deg_C|C|° C|degrees Celsius|Celsius|Grad C|oC"),
    ("K", 461.67 / 1.8, "degF|°F|DEG F|DEGF|F|deg F|Fahrenheit"),
    ("K", 2 / 1.8, "degR|°R|R|ΔdegF"),
    ("K/s", 2 / 60, "degC/min|°C/min|K/min|C/MIN"),
    ("Pa", 2e5, "bar|BAR|bara|bar(a)|bar abs|BarA"),
    ("Pa", 2e5 + ATM, "barg|BARG|bar(g)|bar g|bar (g)|bar_g|barü|bar gauge"),
    ("Pa", 2 * PSI + ATM, "psig|PSIG|psi(g)"),
    ("Pa", 2 * PSI, "psia|PSI|PSIA"),
    ("Pa", 2e3 + ATM, "kPag|KPAG|kPa(g)|kPa g"),
    ("Pa", 2e6, "MPa|MPA|MPa(a)"),
    ("Pa", 2 * 98066.5 + ATM, "kg/cm2g|kgf/cm²(g)|KG/CM2 G"),
    ("Pa", 2 * 98066.5, "kg/cm2|kgf/cm²|kg/cm2a"),
    ("Pa", 2 * 9.80665, "mmH2O|mm H2O|MMWC|mm w.c.|mmH₂O"),
    ("Pa", 2 * 249.0889, "inH2O|in H2O|in. WC"),
    ("Pa·s", 2e-3, "cP|CP|mPa.s|mPa s|mPa·s"),
    ("1", 0.02, "%|wt%|WT %|wt.%|% w/w|mol%|mol-%|vol%|%v/v|PCT|percent|% open|wt_pct"),
    ("1", 2e-6, "ppm|PPM|ppmv|ppmw|ppm(v)|mg/kg"),
    ("1", 2, "-|1|fraction|mole fraction|kg/kg|w/w"),
    ("kg/m³", 2e-3, "mg/L|MG/L|mg/l|g/m3"),
    ("mol/m³", 2000, "M|mol/L|kmol/m3"),
    ("W", 2e3, "kW|KW|kw|kJ/s"),
    ("W", 2e6 * 1055.056 / 3600, "MMBtu/h|MMBTU/HR"),
    ("J/K/kg", 2e3, "kJ/kg K|kJ/kgK|kJ/(kg·K)|kJ/kg-degC"),
    ("S/m", 2e-4, "uS/cm|µS/cm|US/CM"),
    ("1/s", 2 / 60, "rpm|RPM|1/min|U/min"),
    ("rad/s", 0.2094395, "rpm"),
    ("s", 120, "Min|MINUTES|mins|m"),
    ("m", 2, "m|M|metres|Meters"),
]


@pytest.mark.parametrize(("target", "right", "spellings"), SPELLINGS)
def test_spellings(target, right, spellings):
    for spelling in spellings.split("|"):
        found = convert(spelling, target)
        assert found.to_tag(2.0) == pytest.approx(right, rel=2e-6), spelling
        # A tag's label is read again when a log meets it.
        assert convert(convert(target, spelling).label or "1", target).to_tag(2.0) == pytest.approx(
            right, rel=2e-6
        )


@pytest.mark.parametrize(
    ("source", "target", "reason"),
    [
        ("ton/h", "kg/s", "ambiguous"),
        ("TPH", "kg/s", "ambiguous"),
        ("Mlb/h", "kg/s", "ambiguous"),
        ("MBtu/h", "W", "ambiguous"),
        ("Sm3/h", "mol/s", "ambiguous"),
        ("mw", "W", "ambiguous"),
        ("ppt", "1", "ambiguous"),
        ("wt%", "mol%", "composition"),
        ("ppmv", "ppmw", "composition"),
        ("Nm3/h", "m³/s", "different things"),
        ("m/s", "1", "different things"),
        ("zorbs", "K", "not a known unit"),
        ("m**9**9**9", "K", "not a known unit"),
        ("kg/(", "K", "not a known unit"),
    ],
)
def test_what_cannot_be_converted_says_why(source, target, reason):
    with pytest.raises(UnitError, match=reason):
        convert(source, target)


def test_units_in_names():
    for name in (
        "F (m3/h)",
        "F [m3/h]",
        "F {m3/h}",
        "F m3/h",
        "F, m3/h",
        "F in m3/h",
        "F / m3/h",
        "F_(m3/h)",
    ):
        assert split_unit(name) == ("F", "m3/h")
    assert [split_unit(name)[1] for name in ("P bar(g)", "T_degC", "F_kg_h", "T, K")] == [
        "bar(g)",
        "degC",
        "kg_h",
        "K",
    ]
    for name in ("T_R", "T_min", "x[1]", "Date/Time", "k_m", "Pump on/off", "S_NH", "Flow in"):
        assert split_unit(name) == (name, None)
    times = ("Time (Min)", "time_min", "TimeSec", "t/h", "Minutes", "time", "t")
    assert [time_unit_in(name) for name in times] == ["Min", "min", "Sec", "h", "Minutes", None, None]


def test_a_plants_letters_are_not_taken_for_far_prefixes():
    assert convert("Am3/h", "m3/h").factor == 1
    for source, target in (("MGAL/D", "m3/s"), ("Mm3/d", "m3/s"), ("MSCFD", "mol/s"), ("Em3/h", "m3/s")):
        with pytest.raises(UnitError, match=r"ambiguous|not a known"):
            convert(source, target)
