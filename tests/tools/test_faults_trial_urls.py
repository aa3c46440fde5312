"""Files that `write_dataset` made, as users name them on a disk and on a web server."""

import pytest
from support import write
from support.servers import Web, serving

from stoker import Dataset, StokerError
from stoker.fields import IntField


@pytest.fixture
def server(tmp_path, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with serving(Web) as server:
        for name in ("08", "09", "10"):
            path = write(tmp_path / f"{name}.stoker", {"n": IntField()}, [(int(name),)])
            server.objects[path.name] = path.read_bytes()
        yield server


def test_braces_spell_out_shards(server, tmp_path):
    for folder in (server.url, tmp_path):
        assert list(Dataset(f"{folder}/{{08..10}}.stoker")) == [(8,), (9,), (10,)]
        assert list(Dataset(f"{folder}/{{10,08}}.stoker")) == [(10,), (8,)]
    assert list(Dataset(f"{server.url}/08.stoker?token={{a,b}}")) == [(8,)]
    assert list(Dataset((tmp_path / "09.stoker").rename(tmp_path / "{10,08}.stoker"))) == [(9,)]


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"<!DOCTYPE html><html>Sign in", "a web page"), (b"version https://git-lfs.github.com/spec/v1", "git lfs pull")],
)
def test_a_failed_download_is_named(server, tmp_path, content, words):
    server.objects["a.stoker"] = content.ljust(200)
    (tmp_path / "a.stoker").write_bytes(content.ljust(200))
    for folder in (server.url, tmp_path):
        with pytest.raises(StokerError, match=words):
            Dataset(f"{folder}/a.stoker")


def test_a_signature_can_be_sent_as_it_is_written(server):
    server.fault = lambda request: None if request.path.endswith("?sig=a%2Fb%3D") else 403
    assert list(Dataset(f"{server.url}/08.stoker?sig=a%2Fb%3D", storage_options={"encoded": True})) == [(8,)]
