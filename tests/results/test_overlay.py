import idaes_estim as ie
from idaes_estim.flowsheets import bioreactor


def test_several_runs_share_a_figure(tmp_path):
    fs = bioreactor.build().fs
    log = ie.simulate(fs.plant, steps=5).log
    runs = {"filtered": fs.estimator.run(log), "smoothed": fs.estimator.smooth(log)}
    figure = ie.plot_estimates(runs, tmp_path / "both.png", tags=["x2"])
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["filtered ± 2σ", "smoothed ± 2σ"]
