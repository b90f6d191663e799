from examples import gan


def test_it_learns_the_ring_across_a_restart(tmp_path, capsys):
    gan.main(str(tmp_path), steps=500, plan="graph")
    capsys.readouterr()
    before, after = gan.main(str(tmp_path), steps=1500, plan="graph")
    assert "ckpt-500" in capsys.readouterr().out
    assert after < 0.2 * before
