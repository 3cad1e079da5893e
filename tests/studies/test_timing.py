from itertools import count

import idaes_estim as ie
from idaes_estim.flowsheets import bioreactor
from idaes_estim.studies.comparison import runs


def test_every_step_of_a_comparison_is_timed(monkeypatch):
    monkeypatch.setattr(runs.time, "thread_time", count().__next__)
    result = ie.compare([bioreactor.build().fs.estimator, "ekf"], runs=1, steps=30)
    assert result.summary["seconds_per_step"].tolist() == [1, 1]
