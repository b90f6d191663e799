from examples import gan


def test_the_gan_learns_the_ring_across_a_restart(tmp_path, capsys):
    gan.main(str(tmp_path), steps=200, plan="graph")
    capsys.readouterr()
    before, after = gan.main(str(tmp_path), steps=700, plan="graph")
    assert "ckpt-200" in capsys.readouterr().out
    assert after < 0.3 * before
