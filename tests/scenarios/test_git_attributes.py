"""Salt reads a git pillar from a checkout, so `.gitattributes` counts. git's own checkout gives the expected bytes."""

import base64

from conftest import saltern_only
from estate import write_files
from peer import Peer
from python_site import PythonSite

pytestmark = saltern_only

RULES = r"""
[attr]windows text eol=crlf
# *.txt eol=crlf
*.ps1 windows
*.auto text=auto eol=crlf
*.bin eol=crlf binary
/pillar/top.bat eol=crlf
pillar/deep/**/*.ini eol=crlf
pillar/all/** eol=crlf
pillar/all/but -text
pillar/dir/ eol=crlf
my[[:space:]]file eol=crlf
"quoted \303\251" eol=crlf
[^a-m]\?.x eol=crlf
*.id ident
"""
NAMES = ["a.txt", "a.ps1", "sub/a.ps1", "sub/b.ps1", "sub/c.ps1", "a.auto", "a.bin", "top.bat", "sub/top.bat", "a.id"]
NAMES += ["deep/a.ini", "deep/x/y/a.ini", "a.ini", "all/x/y", "all/but", "dir/a", "my file", "quoted é", "z?.x", "za.x"]
FILES = dict.fromkeys(NAMES, "one $Id$\ntwo\n") | {
    "mixed.ps1": "a\r\nb\n",
    "mixed.auto": "a\r\nb\n",
    "nul.auto": "\0\n",
}
READER = """\
{%- set here = tplpath.rsplit('/', 1)[0] %}
{%- for name in grains.names %}
{{ name | json }}: {{ salt['file.read'](here ~ '/' ~ name, binary=True) | base64_encode }}
{%- endfor %}
"""


def serve(site, files, rules):
    """The files are committed first, so that git stores them as they are."""
    repo = site.git_repo("pillar")
    write_files(repo.path / "pillar", {"top.sls": "base: {'*': [{{ grains.sls }}]}", "read.sls": READER, **files})
    (repo.path / "pillar/link").symlink_to(next(iter(files)))
    repo.commit({})
    write_files(repo.path, rules)
    repo.git("add", *rules)
    repo.git("commit", "-qm", "attributes")
    site.config.update(fileserver_backend=["gitfs"], gitfs_remotes=[repo.url], pillar_safe_render_error=False)
    site.start(ext_pillar=[{"git": [{f"master {repo.url}": [{"root": "pillar"}]}]}])
    return repo, Peer(site, "ann").enrolled()


def test_line_ends_are_those_of_a_checkout_and_gitfs_serves_what_is_stored():
    with PythonSite() as site:
        rules = {".gitattributes": RULES, "pillar/sub/.gitattributes": "b.ps1 eol=lf\r\nc.ps1 !eol\r\n"}
        repo, ann = serve(site, {"first.ps1": "a\n", **FILES}, rules)
        repo.git("clone", "-q", ".", site.root / "clone")
        names = [*FILES, "link"]
        served = {
            name: base64.b64decode(text) for name, text in ann.pillar(grains={"sls": "read", "names": names}).items()
        }
        assert served == {name: (site.root / "clone/pillar" / name).read_bytes() for name in names}
        assert (served["link"], ann.fetch("pillar/first.ps1")) == (b"a\r\n", "a\n")


def test_a_file_with_a_filter_fails_only_those_that_read_it():
    with PythonSite() as site:
        files = {
            "tls.key": "encoded",
            "open.key": "plain",
            "vault.sls": "a: 1",
            "calm.sls": "#!py\ndef run(): return {'a': 1}",
        }
        files["nosy.sls"] = "#!py\ndef run(): return {'a': open(__file__.replace('nosy.sls', 'tls.key')).read()}"
        rules = "*.key filter=lfs -text\nopen.key !filter\nvault.sls filter=git-crypt\n"
        _, ann = serve(site, files, {".gitattributes": rules})
        assert list(ann.pillar(grains={"sls": "read", "names": ["open.key"]})) == ["open.key"]
        assert ann.pillar(grains={"sls": "calm"}) == {"a": 1}
        for sls, name, cause in [
            ("read", "tls.key", "filter=lfs"),
            ("read", "link", "filter=lfs"),
            ("vault", "", "filter=git-crypt"),
            ("nosy", "", "tls.key"),
        ]:
            pillar = ann.pillar(grains={"sls": sls, "names": [name]})
            assert list(pillar) == ["_errors"] and cause in pillar["_errors"][0]
