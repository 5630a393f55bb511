"""Every cipher that the local GnuPG offers opens, and a kind of key that does not is named."""

import base64
import re

import pytest

from conftest import Site, saltern_only, yaml_block
from estate import write_files
from peer import Peer

pytestmark = saltern_only

SECRET = "brine and pepper " * 40


@pytest.fixture
def site():
    with Site() as site:
        write_files(site.pillar, {"top.sls": "base: {'*': [a]}"})
        site.config["pillar_safe_render_error"] = False
        yield site


def opened(site, peer, message):
    write_files(site.pillar, {"a.sls": "#!yaml|gpg\na: " + yaml_block(message, 2)})
    return peer.pillar()


def with_a_bit_changed(message):
    lines = [line for line in message.splitlines()[2:-1] if not line.startswith("=")]
    packets = bytearray(base64.b64decode("".join(lines)))
    packets[-30] ^= 1
    return f"-----BEGIN PGP MESSAGE-----\n\n{base64.encodebytes(packets).decode()}-----END PGP MESSAGE-----\n"


@pytest.mark.parametrize("key", ["rsa2048", "future-default"])
def test_each_cipher_opens_and_shows_tampering(site, key):
    home = site.gpg()
    if key != "rsa2048":
        home.gpg("--passphrase", "", "--quick-gen-key", "curve@example.invalid", key, "default", "never")
    recipient = "lab@example.invalid" if key == "rsa2048" else "curve@example.invalid"
    site.start_master()
    ann = Peer(site, "ann").enrolled()
    ciphers = re.search(r"cfg:ciphername:(.*)", home.gpg("--with-colons", "--list-config"))[1].split(";")
    assert {"CAMELLIA256", "TWOFISH", "CAST5"} < set(ciphers)
    for cipher in ciphers:
        message = home.gpg("--armor", "--cipher-algo", cipher, "--encrypt", "-r", recipient, stdin=SECRET)
        assert opened(site, ann, message) == {"a": SECRET}, cipher
        assert "integrity check" in opened(site, ann, with_a_bit_changed(message))["_errors"][0], cipher


def test_an_elgamal_key_is_named(site):
    home = site.gpg()
    fingerprint = home.gpg("--with-colons", "--list-keys").split("fpr:::::::::")[1][:40]
    home.gpg("--passphrase", "", "--quick-add-key", fingerprint, "elg1024", "encr")
    site.start_master()
    (error,) = opened(site, Peer(site, "ann").enrolled(), home.encrypt(SECRET))["_errors"]
    assert "uses ElGamal, which is not supported" in error
