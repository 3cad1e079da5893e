"""The runs from which the stored checkpoints were saved. Run it to write the files of a new release.

Each is saved in mid-fault: one sensor has been frozen for 20 rows, and another has just spiked. Beside it
is what the release that saved it went on to estimate from further rows.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import idaes_estim as ie
from idaes_estim.flowsheets import bioreactor
from tests.plants import Linear

FOLDER = Path(__file__).parent
SAVED_AFTER, LATE_ROW = 60, 30
METHODS = {
    "ekf": ("EKF", {}),
    "ags-ekf": ("AGSEKF", {"bounds": {"c": (-2, 2)}}),
    "ags-ekf-published": ("AGSEKF", {"variant": "published"}),
    "ukf": ("UKF", {}),
    "gsf": ("GSF", {}),
    "particle-filter": ("ParticleFilter", {"n_particles": 200}),
    "mhe": ("MHE", {"horizon": 4}),
    "neural-lox": ("NeuralLOX", {}),
}


def block_for(method):
    name, options = METHODS[method]
    if name == "NeuralLOX":
        m = bioreactor.build()
        m.fs.lox = ie.NeuralLOX(plant=m.fs.plant, network=FOLDER / "network_v1.npz")
        return m.fs.lox
    m = Linear.build()
    m.filter = getattr(ie, name)(plant=m.plant, **Linear.options(), **options)
    return m.filter


def faulty_log(method):
    """The log, the frozen sensor, and its late sample."""
    if method == "neural-lox":
        log, frozen = pd.read_csv(FOLDER / "bioreactor.csv", index_col=0), "x1"
    else:
        log, frozen = Linear.log(rows=70, uneven=False), "y1"
        log.loc[log.index[SAVED_AFTER - 1], "y2"] = 40.0
    late = log[frozen].iloc[: LATE_ROW + 1].dropna().iloc[-1:]
    log.loc[late.index, frozen] = np.nan
    log.loc[log.index[40] :, frozen] = log[frozen].iloc[:41].dropna().iloc[-1]
    return log, frozen, (float(late.index[0]), float(late.iloc[0]))


def go_on(block, method, late):
    """The estimates of the rows after the checkpoint, with or without the late sample."""
    log, frozen, sample = faulty_log(method)
    rows = []
    for k in range(SAVED_AFTER, len(log)):
        estimate = block.step(
            u_prev={"u": log["u"].iloc[k - 1]},
            y=log.drop(columns="u").iloc[k].to_dict(),
            late={frozen: sample} if late and k == SAVED_AFTER else None,
        )
        tags = ["x1", "x2"] if method == "neural-lox" else list(Linear.STATES)
        mean, std = [estimate[tag] for tag in tags], [estimate.std(tag) for tag in tags]
        rows.append({"mean": mean, "std": std, "status": estimate.status})
    return rows


def write(version):
    expected = {}
    for method in METHODS:
        block, path = block_for(method), FOLDER / f"{method}_v{version}.npz"
        block.run(faulty_log(method)[0].iloc[:SAVED_AFTER])
        block.save(path)
        expected[method] = go_on(block, method, late=False)
    (FOLDER / f"continued_v{version}.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(int(sys.argv[1]))
