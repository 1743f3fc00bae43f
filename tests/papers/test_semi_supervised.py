from oddhost.papers.semi_supervised import run_experiments


def test_cluster_labelling_outperforms_supervised_svm_on_two_moons(tmp_path):
    text = run_experiments(tmp_path, None, quick=True)
    cells = next(line for line in text.splitlines() if line.startswith("| two moons | 1 |")).split("|")
    assert float(cells[3]) > 0.98 > float(cells[5])
    for name in "cluster-labelling.png", "width-criterion.png":
        assert name in text
        assert (tmp_path / name).stat().st_size
