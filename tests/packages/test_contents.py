"""What the packages hold, and what the distributions' tools make of them."""

import re
import tarfile

from machine import run


def test_the_checksums_cover_the_binary_and_both_packages(packages):
    checked = run("sha256sum", "--check", "--strict", "SHA256SUMS", cwd=packages / "1")
    assert re.fullmatch(r"master: OK\nsaltern_.*\.deb: OK\nsaltern-.*\.rpm: OK", checked)


def test_lintian_finds_no_error(packages):
    print(run("lintian", "--allow-root", "--fail-on", "error", *packages.glob("1/*.deb")))


def test_the_licences_cover_the_crates_the_c_libraries_and_the_lgpl(packages, tmp_path):
    run("dpkg-deb", "--extract", *packages.glob("1/*.deb"), tmp_path)
    docs = tmp_path / "usr/share/doc/saltern"
    notices = (docs / "THIRD-PARTY").read_text()
    libraries = ("OpenSSL", "libgit2", "libssh2", "zlib", "SQLite", "tokio")
    for part in ("The GNU C Library", "libgcc", "The Rust standard", *libraries):
        assert f"\n{part}" in notices.split("=====")[0]
    for words in ("GNU LESSER GENERAL PUBLIC LICENSE", "GCC RUNTIME LIBRARY EXCEPTION", "Julian Seward", "Mark Adler"):
        assert words in notices
    assert "apt-get source glibc=" in (docs / "RELINKING").read_text()
    with tarfile.open(docs / "source.tar.gz") as source:
        needed = {"Cargo.lock", "src/main.rs", "packaging/build", "libraries/sequoia-openpgp/src/lib.rs"}
        assert {f"saltern/{name}" for name in needed} <= set(source.getnames())


def test_rpm_installs_and_erases_in_an_empty_root(packages, tmp_path):
    def rpm(*arguments):
        return run("rpm", "--root", tmp_path, "--dbpath", "/rpmdb", *arguments)

    assert "warning" not in rpm("--install", *packages.glob("1/*.rpm")).lower()
    assert run("chroot", tmp_path, "/usr/bin/master", "--version").startswith("master ")
    assert rpm("--query", "--configfiles", "saltern").split() == ["/etc/logrotate.d/saltern", "/etc/master"]
    for name in (
        "lib/systemd/system/saltern.service",
        "share/man/man1/master.1.gz",
        "share/bash-completion/completions/master",
        "share/zsh/site-functions/_master",
        "share/fish/vendor_completions.d/master.fish",
        "share/licenses/saltern/THIRD-PARTY",
        "share/doc/saltern/docs/migration.md",
        "share/doc/saltern/conf/alerts.yml",
    ):
        assert (tmp_path / "usr" / name).stat().st_size > 0

    (tmp_path / "etc/master").write_text("timeout: 7\n")
    run("chroot", tmp_path, "/usr/bin/master", "key", "--gen-keys", "master", "--gen-keys-dir", "/etc")
    rpm("--reinstall", *packages.glob("1/*.rpm"))
    assert (tmp_path / "etc/master").read_text() == "timeout: 7\n"

    rpm("--erase", "saltern")
    left = {str(path.relative_to(tmp_path)) for path in tmp_path.glob("[eu]*/**/*") if path.is_file()}
    assert left == {"etc/master.rpmsave", "etc/master.pem", "etc/master.pub"}
    assert not (tmp_path / "usr/share/doc/saltern").exists()
