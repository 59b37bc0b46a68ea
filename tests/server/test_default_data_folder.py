"""Which data folder a command uses when none is named."""

from server.data_folder import DATABASE, chosen_folder


def test_a_service_accounts_data_is_found_in_its_home_unless_the_usual_folder_has_some(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("MUSTER_DATA", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    usual = tmp_path / ".local/share/muster"
    assert chosen_folder() == usual
    (tmp_path / DATABASE).touch()
    assert chosen_folder() == tmp_path
    usual.mkdir(parents=True)
    (usual / DATABASE).touch()
    assert chosen_folder() == usual
