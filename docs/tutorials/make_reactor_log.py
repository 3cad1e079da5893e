"""Simulates the tutorial's historian export. Run it in a folder that holds the tutorial's reactor.py."""

import runpy

import numpy as np
import pandas as pd

import idaes_estim as ie

m = runpy.run_path("reactor.py")["build"]()
m.fs.kinetics.arrhenius = 2.2e6
levels = {"flow": [60, 90, 45, 100, 70, 50], "duty": [5, 20, 10, 2, 25, 8]}
log = ie.simulate(
    m.fs.plant,
    inputs=pd.DataFrame({tag: np.repeat(values, 40) for tag, values in levels.items()}, range(0, 1200, 5)),
    process_noise={"T": 0.03, "NaOH": 0.02},
    measurement_noise={"T": 0.1, "NaOH": 0.05},
    seed=0,
).log

export = pd.DataFrame(
    {
        "FI-101 (M3/H)": log["flow"] * 0.06,
        "JI-102 (KW)": log["duty"],
        "TI-103 (DEG F)": log["T"] * 1.8 + 32,
        "AI-104 (mmol/L)": log["NaOH"],
    }
).round(3)
export.loc[700:780, "TI-103 (DEG F)"] = export.loc[700, "TI-103 (DEG F)"]
export.loc[300, "AI-104 (mmol/L)"] += 1.5
export.loc[500, "AI-104 (mmol/L)"] = -9999
export.loc[[5, *range(900, 950, 5)], "AI-104 (mmol/L)"] = np.nan
export.index = pd.Timestamp("2024-03-25 08:00") + pd.to_timedelta(export.index, unit="s")
export.to_csv(
    "reactor-log.csv",
    sep=";",
    decimal=",",
    na_rep="Bad",
    date_format="%d.%m.%Y %H:%M:%S",
    index_label="Timestamp",
)
